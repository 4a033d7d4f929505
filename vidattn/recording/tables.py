"""A recording as text."""

import math
import statistics
from collections.abc import Iterator, Sequence

from vidattn.core.table import format_table
from vidattn.recording.entries import Call, Entry, Label, Pass, share_kept
from vidattn.recording.layers import by_layer, severity

WORST_LAYERS = 5
_NONE = "-"
_HEADINGS = "Rule", "Variant", "Kernel", "Calls", "Queries", "Keys kept", "ms", "Speed-up", "Mean error", "Worst error"
_NOTES = {
    "-": "- Not known, or not measured.",
    "*": "* Only first calls were timed, which also plan and compile. Record more calls.",
}


def kernels(calls: Sequence[Call]) -> str:
    """Returns a row for each kernel and length."""
    groups: dict[tuple[str, int], list[Call]] = {}
    for call in calls:
        kernel = call.kernel if call.side is None else f"{call.kernel} ({call.side})"
        groups.setdefault((kernel, call.queries), []).append(call)
    rows = [
        (kernel, _count([call.shared for call in own]), f"{queries:,}", _shares([call.kept for call in own]))
        for (kernel, queries), own in groups.items()
    ]
    return format_table([("Kernel", "Calls", "Queries", "Blocks kept"), *rows])


def _count(shared: list[bool]) -> str:
    """Counts calls, and those of them that ran on another guidance branch's choices."""
    return f"{len(shared):,}" + (f" ({sum(shared):,} shared)" if any(shared) else "")


def costs(entries: Sequence[Entry]) -> str:
    """Returns a row for each rule, kernel and length, with its other passes below it, and then the worst layers."""
    groups: dict[tuple[Label, str, int], list[Entry]] = {}
    for entry in entries:
        groups.setdefault((entry.label, entry.passes[0].kernel, entry.passes[0].queries), []).append(entry)
    rows = [row for (label, _, _), own in groups.items() for row in _rule_rows(label, own)]
    figures = [cell for row in rows for cell in row[5:]]
    notes = [note for mark, note in _NOTES.items() if any(cell.endswith(mark) for cell in figures)]
    return "\n\n".join(filter(None, ["\n".join([format_table([_HEADINGS, *rows]), *notes]), _worst_layers(entries)]))


def _rule_rows(label: Label, entries: list[Entry]) -> Iterator[tuple[str, ...]]:
    """Yields a rule's rows. The time and the errors are those of whole calls, and stand in the first."""
    kinds: dict[tuple[str | None, str, int], dict[Entry, list[Pass]]] = {}
    for entry in entries:
        for each in entry.passes:
            side = each.side or ("recomputation" if entry.recomputed else None)
            kinds.setdefault((side, each.kernel, each.queries), {}).setdefault(entry, []).append(each)
    rule, first_passes = label.rule or _NONE, [entry for entry in entries if not entry.recomputed]
    for position, ((side, kernel, queries), passes) in enumerate(kinds.items()):
        counts = kernel, _count([own[0].shared for own in passes.values()]), f"{queries:,}"
        kept = _shares([share_kept(own) for own in passes.values()])
        if position == 0 and side is None:
            yield rule, label.variant or _NONE, *counts, kept, *_times(first_passes), *_error_cells(first_passes)
        else:
            yield "" if position else rule, f"+ {side or 'another pass'}", *counts, "" if side else kept, *[""] * 4


def _shares(shares: list[float]) -> str:
    if any(map(math.isnan, shares)):
        return _NONE
    mean, least, most = (f"{pick(shares):.1%}" for pick in (statistics.fmean, min, max))
    return mean if least == most else f"{mean} ({least} to {most})"


def _times(entries: list[Entry]) -> tuple[str, str]:
    """Returns the median time of a call, and dense attention's time over it."""
    later = [entry for entry in entries if not entry.planned]
    times = [(seconds, entry.dense_seconds()) for entry in later or entries if (seconds := entry.seconds())]
    ratios, mark = [dense / seconds for seconds, dense in times if dense], "" if later else "*"
    return (
        f"{1000 * statistics.median_low(seconds for seconds, _ in times):,.2f}{mark}" if times else _NONE,
        f"{statistics.median_high(ratios):.2f}x{mark}" if ratios else _NONE,
    )


def _errors(entries: list[Entry]) -> dict[Entry, float]:
    return {entry: error for entry in entries if (error := entry.error()) is not None}


def _error_cells(entries: list[Entry]) -> tuple[str, str]:
    if not (errors := _errors(entries).values()):
        return _NONE, _NONE
    return f"{statistics.fmean(errors):.3f}", f"{max(errors, key=severity):.3f}"


def _worst_layers(entries: Sequence[Entry]) -> str:
    """Lists the layers with the largest mean error, but none whose errors all round to 0."""
    word, layers = by_layer(entries)
    ranked = []
    for number, own in layers.items():
        if (errors := _errors(own)) and (cells := _error_cells(own))[1] != "0.000":
            step = max(errors.items(), key=lambda item: severity(item[1]))[0].step
            row = str(number), *cells, _NONE if step is None else str(step)
            ranked.append((severity(statistics.fmean(errors.values())), row))
    rows = [row for _, row in sorted(ranked, reverse=True)[:WORST_LAYERS]]
    return format_table([(f"Worst {word}s", "Mean error", "Worst error", "At step"), *rows]) if rows else ""
