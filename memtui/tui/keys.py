"""Every key, what it does, and how the help screen words it.

An action `name` runs the method `do_name` of the current pane, or else of the screen. Any numbers
after the name are its arguments. A key that only one pane has may be declared in its `own_keys`.
"""

from collections.abc import Iterable
from typing import NamedTuple


class Keys(NamedTuple):
    shown: str
    about: str
    actions: dict[str, str]
    """By the character typed, or Textual's name for a key that has none."""


MOST_PANES = 9
"""Each has a digit."""

_PANE_KEYS = Keys(
    "Tab",
    "panes",
    {"tab": "next_pane", "shift+tab": "previous_pane"}
    | {str(digit): f"pane {digit}" for digit in range(1, MOST_PANES + 1)},
)
_SECTIONS = {
    "Move": (
        Keys("↑ ↓  j k", "move", {"up": "up", "k": "up", "down": "down", "j": "down"}),
        Keys("PgUp PgDn", "a page", {"pageup": "page_up", "pagedown": "page_down"}),
        Keys(
            "g G", "first and last row", {"g": "first", "home": "first", "G": "last", "end": "last"}
        ),
        Keys(
            "← →  h l",
            "collapse and expand",
            {"left": "left", "h": "left", "right": "right", "l": "right"},
        ),
        Keys("Space", "toggle a branch", {" ": "toggle"}),
        Keys("Enter", "zoom or drill into the row", {"enter": "open"}),
        Keys(
            "Esc",
            "go back; then clear the window, then the filter",
            {"escape": "back", "backspace": "back"},
        ),
        Keys("e", "expand the hot path below the cursor", {"e": "hot_path"}),
        Keys("n N", "next and previous heaviest leaf", {"n": "next_leaf", "N": "previous_leaf"}),
        _PANE_KEYS,
        Keys("H L", "scroll columns sideways", {"H": "scroll_left", "L": "scroll_right"}),
    ),
    "View": (
        Keys("/", "filter as you type", {"/": "filter"}),
        Keys("s", "choose the sort column", {"s": "sort_menu"}),
        Keys(
            "< >  r",
            "sort by the previous or next column; reverse",
            {"<": "sort_left", ">": "sort_right", "r": "reverse"},
        ),
        Keys("b", "group by", {"b": "group"}),
        Keys("a", "aggregation: sum, mean, max, min", {"a": "aggregate"}),
        Keys("m", "metric: live or allocated bytes, device or host time", {"m": "metric"}),
        Keys("i", "invert the tree; on an operator, show its callers", {"i": "invert"}),
        Keys("f", "show framework frames", {"f": "frames"}),
        Keys("t", "the full stack, with source lines", {"t": "details"}),
        Keys("x", "what if this row's blocks were gone", {"x": "what_if"}),
    ),
    "Time": (
        Keys("[ ]", "move the cursor", {"[": "cursor -1", "]": "cursor 1"}),
        Keys(", .", "move it by one event", {",": "nudge -1", ".": "nudge 1"}),
        Keys("{ }", "previous and next step", {"{": "step -1", "}": "step 1"}),
        Keys("p", "the peak; again for the out-of-memory event", {"p": "peak"}),
        Keys("( )", "previous and next spike", {"(": "spike -1", ")": "spike 1"}),
        Keys("S", "what is this spike: only what was born since its trough", {"S": "since"}),
        Keys("+ -", "zoom the curve", {"+": "zoom 1", "=": "zoom 1", "-": "zoom -1"}),
        Keys("v", "start or end a window at the cursor", {"v": "window"}),
        Keys("c", "in the table of ranks, compare with the median one", {"c": "compare"}),
        Keys("d", "next device or graph; the table of ranks", {"d": "device"}),
    ),
    "Share": (
        Keys("y", "copy the row (OSC 52)", {"y": "copy"}),
        Keys("w", "write this view to a .txt, .json, .csv, .md or .folded file", {"w": "write"}),
        Keys("o", "open the source line in $EDITOR", {"o": "edit"}),
        Keys("?", "this help, and the notes on this file", {"?": "help"}),
        Keys("q  Ctrl+C", "quit", {"q": "quit"}),
    ),
}


def sections(panes: int) -> dict[str, list[Keys]]:
    """The keys by topic, as a screen with this many panes has them."""
    digits = _PANE_KEYS._replace(shown=f"Tab  1-{panes}" if panes > 1 else "Tab")
    return {
        topic: [digits if keys is _PANE_KEYS else keys for keys in group]
        for topic, group in _SECTIONS.items()
    }


def actions_of(group: Iterable[Keys]) -> dict[str, str]:
    return {key: action for keys in group for key, action in keys.actions.items()}


ACTIONS = actions_of(keys for group in _SECTIONS.values() for keys in group)

FILTER_HELP = (
    "A filter is a regex, searched in names and paths; it ignores case unless it has a capital."
    " A stack matches if any of its frames does. A leading ! hides matches. Terms before the regex"
    " narrow further: type:Conv dtype:float16 category:activation module:mlp stream:7 time>1ms"
    " size>10MiB."
)
