import pytest
from IPython.utils.capture import capture_output

from gpukit.notebook.lab.stamps import stamp
from gpukit.report import MIME_TYPE

MODEL = "net = torch.nn.Linear(2, 2)"
COPIED = "w = torch.nn.Parameter(torch.ones(2)).to('cuda')"


@pytest.fixture
def broken(gpu, page):
    page.run("import torch\nx = torch.ones(2, device='cuda')", "data")
    page.run(MODEL, "model")
    page.run("net(x)", "use")
    assert [(problem["cellId"], problem["count"], problem["stored"]) for problem in page.problems] == [("use", 3, True)]
    return page


@pytest.mark.parametrize(
    ("source", "cell_id"),
    [
        ("net.cuda()(x)", "use"),
        ("pass", "use"),
        ("net.cuda()", "other"),
        ("x = x.cpu()", "other"),
        ("del net", "other"),
        (f"{MODEL}.cuda()", "model"),
    ],
)
def test_an_error_goes_once_it_is_fixed(broken, source, cell_id):
    broken.run(source, cell_id)
    assert broken.problems == []


@pytest.mark.parametrize(
    ("source", "cell_id"),
    [("net(x)", "use"), ("net(x", "use"), (MODEL, "model"), ("net.eval()", "other"), ("x = x + 1", "other")],
)
def test_an_error_stays_while_it_is_not(broken, source, cell_id):
    broken.run(source, cell_id)
    assert [problem["cellId"] for problem in broken.problems] == ["use"]


def test_an_error_in_a_function_goes_when_its_line_is_rewritten(gpu, page):
    page.run("import torch\ndef f(x):\n    return x + torch.ones(2)", "define")
    page.run("f(torch.ones(2, device='cuda'))", "use")
    assert len(page.problems) == 1
    page.run("def f(x):\n    return x + torch.ones_like(x)", "define")
    assert page.problems == []


def test_a_later_page_hears_of_problems_and_a_stored_report_has_stamps(broken, new_page):
    assert new_page("later").connect().problems[0]["stamps"] == {"model": stamp(MODEL)}
    with capture_output() as captured:
        broken.run("net(x)", "use")
    assert captured.outputs[-1].metadata == {MIME_TYPE: {"stamps": {"model": stamp(MODEL)}}}


def test_a_warning_is_no_output_and_stays_until_it_is_fixed(gpu, page):
    page.run("import torch", "imports")
    with capture_output() as captured:
        page.run(COPIED, "move")
    assert (captured.outputs, captured.stdout, captured.stderr) == ([], "", "")
    page.run("z = 1", "other")
    page.run(COPIED, "move")
    assert [(each["report"]["severity"], each["count"], each["stored"]) for each in page.problems] == [
        ("warning", 4, False)
    ]
    page.run("w = torch.nn.Parameter(torch.ones(2).to('cuda'))", "move")
    assert page.problems == []


def test_code_inside_a_magic_counts_as_its_cell(gpu, page):
    page.ask("watch", on=True)
    page.run(f"%%capture\nimport torch\n{COPIED}", "quiet")
    assert [problem["cellId"] for problem in page.problems] == ["quiet"]
    assert [move["name"] for move in page.all("inventory")[-1]["moves"]] == ["w"]


def test_a_stamp_ignores_only_line_endings_and_trailing_space():
    assert stamp("a\r\nb \n\n") == stamp("a\nb") != stamp("\na\nb")
