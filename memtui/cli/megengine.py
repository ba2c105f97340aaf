"""`memtui megengine`: the flags of MegEngine's `profile_analyze`, on the shared operator query."""

from argparse import Namespace

from memtui.analysis.operators.megengine import Query, Side, ranked, totals
from memtui.analysis.table import Table, Unit
from memtui.cli import console
from memtui.cli.inputs import open_one
from memtui.model.errors import Error
from memtui.report import writers
from memtui.report.layout.lines import to_ascii

_FIELDS = (
    ("side", "Side", Unit.TEXT),
    ("name", "Name", Unit.TEXT),
    ("type", "Type", Unit.TEXT),
    ("id", "Id", Unit.INDEX),
    ("count", "Count", Unit.COUNT),
    ("time_ns", "Time", Unit.NS),
    ("flop", "FLOP", Unit.FLOP),
    ("flop_per_s", "FLOP/s", Unit.FLOP_RATE),
    ("traffic_bytes", "Moved", Unit.BYTES),
    ("bytes_per_s", "Bandwidth", Unit.BYTE_RATE),
    ("input_shapes", "Inputs", Unit.SHAPES),
    ("input_strides", "Strides", Unit.SHAPES),
    ("output_shapes", "Outputs", Unit.SHAPES),
)
_ASCII_BORDERS = str.maketrans("╒╕╘╛╞╡├┤╤╧╪┼═", "++++++++++++=")


def megengine(options: Namespace) -> None:
    if options.aggregate_by and not options.aggregate:
        raise Error("--aggregate-by needs --aggregate sum, mean, max or min")
    profile, _ = open_one(options)
    if profile.calls is None or profile.calls.wait_ns is None:
        raise Error(f"{profile.name}: this is not a graph profile; `memtui ops` reads it")
    query = Query(
        types=tuple(options.type or ()),
        name=options.opr_name,
        dtype=options.input_dtype,
        until=options.top_end_key,
        min_s=options.min_time,
        max_s=options.max_time,
        aggregate=options.aggregate,
        by_type=bool(options.aggregate_by),
        order=options.order_by,
        top=options.top,
    )
    usual: list[Side] = ["device", "host"] if options.show_host else ["device"]
    sides = {None: usual, "summary": []}.get(options.print_only, [options.print_only])
    tables, whole = {side: ranked(profile, query, side) for side in sides}, totals(profile, query)
    notes = (
        profile.notes if query.dtype else [note for note in profile.notes if "dtype" not in note]
    )

    if options.format != "text":
        listed = ({**row, "side": side} for side, table in tables.items() for row in table.rows())
        rows = [[row[key] for key, _, _ in _FIELDS] for row in listed]
        table, fields = (
            Table.of_rows(_FIELDS, rows, beside={"totals": whole}),
            writers.envelope(profile.format, notes),
        )
        console.emit(
            options, writers.write(table, options.format, fields, console.terminal(options))
        )
        console.tell(notes)
        return

    from memtui.report import megengine as report

    parts = []
    if options.print_only in (None, "summary"):
        parts.append(report.summary(whole, options.copy_time, options.confluence))
    for side, table in tables.items():
        if options.dump_only_opr:
            parts.append(report.names(table))
        elif options.confluence:
            parts.append(report.wiki(table, whole[f"{side}_ns"], bool(query.aggregate)))
        else:
            parts.append(report.grid(table, side, whole[f"{side}_ns"]))
    text = "\n\n".join(parts) + "\n"
    is_ascii = console.terminal(options).ascii
    console.emit(options, [to_ascii(text.translate(_ASCII_BORDERS)) if is_ascii else text])
    console.tell(notes)
