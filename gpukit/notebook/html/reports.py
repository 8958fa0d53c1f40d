"""A report as HTML."""

from difflib import SequenceMatcher

from gpukit.notebook.html import elements as el
from gpukit.report import SHOWN_EDITS, Counterpart, Culprit, Edit, Report

_SHOWN_CULPRITS = 4


def report_html(report: Report) -> str:
    colour = el.AMBER if report.severity == "warning" else el.RED
    headline = "Warning: " * (report.severity == "warning") + el.prose(report.message)
    sections = [el.element("strong", headline), _sides(report), _site(report, colour)]
    sections.append("".join(el.element("div", el.prose(note)) for note in report.notes))
    if report.fix:
        edits = [_edit(edit) for edit in report.fix.edits[:SHOWN_EDITS]]
        if (more := len(report.fix.edits) - SHOWN_EDITS) > 0:
            edits.append(el.element("div", el.quiet(f"and {more} more")))
        if edits:
            label, sentence = report.fix.verdict
            mark = el.element("strong", f"✓ {label}") if report.fix.safety == "safe" else el.flag(label)
            edits.insert(0, el.element("div", el.spaced(mark, el.prose(sentence))))
            edits.append(el.quiet("Replace the red lines with the green ones. One click selects those, to be copied."))
        sections.append(f"<strong>Fix:</strong> {el.prose(report.fix.description)}{''.join(edits)}")
    body = "".join(el.element("div", section, "margin:6px 0") for section in sections if section)
    return el.frame(body, "report", f"border-left:4px solid rgb({colour});{el.tint(colour, 0.06)};padding:2px 12px")


def _sides(report: Report) -> str:
    sides: list[Culprit | Counterpart] = [*report.culprits[:_SHOWN_CULPRITS], *filter(None, [report.counterpart])]
    return "&emsp;&ensp;".join(f"{el.code(side.name)} {el.badge(side.device)}" for side in sides if side.device)


def _site(report: Report, colour: str) -> str:
    if not report.site:
        return ""
    before, inside, after = map(el.text, report.site.split())
    if inside:
        inside = el.element(
            "u", inside, f"font-weight:bold;text-decoration:underline wavy rgb({colour});text-underline-offset:3px"
        )
    line = el.block(before + inside + after, f"padding:3px 8px;{el.tint(el.GREY, 0.1)}") if report.site.source else ""
    return el.quiet(report.site.heading) + line


def _edit(edit: Edit) -> str:
    """There is no button here, so one click selects the new lines as they belong in the cell: indented, unsigned."""
    old, new = edit.old.split("\n"), edit.new.split("\n")
    kept = {
        start + step for _, start, size in SequenceMatcher(None, old, new).get_matching_blocks() for step in range(size)
    }
    before = _lines(old, ["-"] * len(old), el.RED, "none")
    after = _lines(new, [" " if index in kept else "+" for index in range(len(new))], el.GREEN, "all")
    return el.element("div", el.quiet(edit.label) + before + after, "margin-top:4px")


def _lines(lines: list[str], signs: list[str], colour: str, selectable: str) -> str:
    # Long lines scroll: wrapping would part them from their signs.
    style = "white-space:pre;-webkit-user-select:{0};user-select:{0};padding:0 0 0 8px".format
    gutter = el.block("\n".join(signs), f"{style('none')};flex:none")
    text = "\t".join(map(el.text, "\n".join(lines).split("\t")))  # tabs stay tabs
    # HTML drops a line break that opens a `pre`.
    code = el.block(f"\n{text}", f"{style(selectable)};flex:auto;overflow-x:auto")
    return el.element("div", gutter + code, f"display:flex;{el.tint(colour, 0.14)}")
