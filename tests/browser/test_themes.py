"""All of gpukit's text can be read in each theme, and each control has a name."""

from playwright.sync_api import expect

from tests.browser.driver import THEMES
from tests.browser.samples import COPIED, DATA, FORWARD, MODEL, SIMULATE, item, open_panel, problems

MIXED = "mixed = nn.Sequential(nn.Linear(2, 2).cuda(), nn.Linear(2, 2))\nmixed"
# WCAG's contrast ratio for each piece of text, with translucent colours painted over one another on a canvas.
CONTRASTS = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext('2d', {willReadFrequently: true});
    const paint = colour => { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); };
    const luminance = () => [0.2126, 0.7152, 0.0722].reduce((sum, weight, channel) => {
        const value = pen.getImageData(0, 0, 1, 1).data[channel] / 255;
        return sum + weight * (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    }, 0.05);
    const lineage = element => element ? [...lineage(element.parentElement), element] : [];
    const hasText = element => [...element.childNodes].some(node => node.nodeType === 3 && node.data.trim());
    return [...document.querySelectorAll('.gpukit *')].filter(hasText).map(element => {
        paint('white');
        lineage(element).forEach(each => paint(getComputedStyle(each).backgroundColor));
        const ground = luminance();
        paint(getComputedStyle(element).color);
        return [element.textContent, Math.max(ground, luminance()) / Math.min(ground, luminance())];
    });
}"""


def test_text_meets_wcag_aa_in_every_theme(lab):
    lab.notebook(SIMULATE, MODEL, MIXED, COPIED, DATA, FORWARD)
    panel = open_panel(lab)
    lab.run_all()
    expect(problems(lab)).to_have_count(2)
    item(lab, "mixed").click()
    expect(panel.locator("[data-odd]")).to_be_visible()
    lab.page.mouse.move(0, 0)
    for theme in THEMES:
        lab.theme(theme)
        contrasts = lab.page.evaluate(CONTRASTS)
        assert len(contrasts) > 60
        assert [pair for pair in contrasts if pair[1] < 4.5] == [], theme
    for control in lab.page.locator(
        ".gpukit :is(button[class*=gpukit], [role=switch], [role=treeitem], [role=meter])"
    ).all():
        assert control.get_attribute("aria-label") or control.text_content().strip()
    assert all(lab.page.locator(".gpukit-Badge").all_text_contents())
