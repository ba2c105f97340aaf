"""The changes that findings call for, in PyTorch's words."""

from memtui.model.profile import Fixes

FIXES = Fixes(
    keep_less="Keep a number (.item()), a copy on the host (.detach().cpu()) or only the latest few."
    " A slice holds its whole tensor until you .clone() it.",
    drop_graph="Use .item() or .detach() on what is kept or added up, including a state that is"
    " carried over. Where no gradient is needed, run it under torch.no_grad().",
    no_grad="Run it under torch.no_grad() or torch.inference_mode(): model.eval() does not turn"
    " gradients off.",
)
