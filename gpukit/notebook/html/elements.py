"""The small pieces that every view is made of. All of a user's text passes through `text`.

Colours are translucent tints under the page's own text colour, so they suit light and dark themes alike.
"""

import html
import re

from gpukit.report import printable

MONO = "font-family:var(--jp-code-font-family,monospace);font-size:var(--jp-code-font-size,13px)"
SANS = "font-family:var(--jp-ui-font-family,sans-serif);font-size:var(--jp-ui-font-size1,13px)"
QUIET = "opacity:.75"
RED, AMBER, GREEN, BLUE, PURPLE, GREY = "229,57,53", "245,140,0", "46,160,67", "33,133,233", "156,89,209", "128,128,128"

_DEVICE_COLOURS = {"cpu": BLUE, "meta": GREY}
_GPU_COLOURS = (GREEN, PURPLE, "0,170,170", "214,80,160")


def text(value: object) -> str:
    return html.escape("\n".join(map(printable, str(value).split("\n"))))


def element(tag: str, content: str, style: str = "") -> str:
    return f'<{tag} style="{style}">{content}</{tag}>' if style else f"<{tag}>{content}</{tag}>"


def frame(content: str, name: str, style: str = "") -> str:
    """The outermost element. Its classes keep MathJax from reading a user's `$` as a formula."""
    classes = f"gpukit-{name} mathjax_ignore tex2jax_ignore"
    return f'<div class="{classes}" style="{SANS};line-height:1.6;text-align:left;{style}">{content}</div>'


def tint(colour: str, strength: float = 0.16) -> str:
    return f"background-color:rgba({colour},{strength})"


def code(value: object) -> str:
    return element("code", text(value), f"{MONO};color:inherit;background-color:transparent;padding:0")


def quiet(value: object) -> str:
    return element("span", text(value), QUIET)


def block(content: str, style: str = "") -> str:
    """Preformatted lines; `content` is already HTML."""
    return element(
        "pre", content, f"{MONO};margin:0;color:inherit;background-color:transparent;white-space:pre-wrap;{style}"
    )


def prose(sentence: str) -> str:
    """A report's sentence, in which backticks mark code."""
    pieces = re.split(r"`([^`]+)`", sentence)
    style = f"{MONO};color:inherit;{tint(GREY, 0.18)};padding:0 3px;border-radius:3px"
    return "".join(
        element("code", text(piece), style) if index % 2 else text(piece) for index, piece in enumerate(pieces)
    )


def badge(device: object) -> str:
    """A device, always by name as well as by colour."""
    kind, _, index = str(device).partition(":")
    colour = _DEVICE_COLOURS.get(kind) or _GPU_COLOURS[int(index) % len(_GPU_COLOURS) if index.isdecimal() else 0]
    shape = f"padding:0 7px;border-radius:9px;border:1px solid rgb({colour});white-space:nowrap"
    return element("span", text(device), f"{MONO};{shape};{tint(colour)}")


def flag(words: str) -> str:
    return element(
        "strong", f"⚠ {text(words)}", f"{tint(AMBER, 0.28)};padding:0 6px;border-radius:3px;white-space:nowrap"
    )


def fold(summary: str, content: str, *, opened: bool) -> str:
    heading = element("summary", summary, "cursor:pointer;display:list-item")
    return f"<details{' open' * opened}>{heading}{content}</details>"


def spaced(*pieces: str) -> str:
    return "&ensp;".join(piece for piece in pieces if piece)
