import gc
import math
import weakref

import torch
from torch import nn

from gpukit.notebook.lab import inventory as inventories
from gpukit.notebook.lab.inventory import Inventory
from gpukit.notebook.lab.rows import row_of


def refresh(inventory, variables, source=""):
    inventory.begin(variables, source)
    return inventory.advance(variables, math.inf)


def test_what_is_listed():
    net = nn.Linear(2, 2)
    variables = {
        "net": net,
        "relu": nn.ReLU(),
        "optimizer": torch.optim.Adam(net.parameters()),
        "lazy": torch.utils.data.DataLoader(range(3)),
        "batch": {"x": torch.ones(1)},
        "numbers": [1, [2]],
        "function": lambda: net,
        "Linear": nn.Linear,
        "torch": torch,
    }
    rows = refresh(Inventory(), variables)["rows"]
    assert [(row["name"], row["category"], row["devices"]) for row in rows] == [
        ("net", "module", ["cpu"]),
        ("relu", "module", []),
        ("optimizer", "optimizer", ["cpu"]),
        ("lazy", "loader", []),
        ("batch", "other", ["cpu"]),
    ]


def test_an_optimizers_step_count_does_not_make_it_mixed(gpu):
    net = nn.Linear(2, 2).to(gpu)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(2, device=gpu)).sum().backward()
    optimizer.step()
    assert row_of("optimizer", optimizer)["devices"] == ["cuda:0"]


def test_the_odd_part_is_named_and_shown_past_the_first_page(gpu):
    net = nn.ModuleList(nn.Linear(2, 2) for _ in range(30)).to(gpu)
    net[25].mask = torch.ones(2)
    assert row_of("net", net)["odd"] == [{"path": "net[25].mask", "devices": ["cpu"]}]
    rows, more = Inventory().children({"net": net}, ["net"], 3)
    assert ([(row["step"], row["holdsOdd"]) for row in rows][2:], more) == ([("[2]", False), ("[25]", True)], 26)
    mask = Inventory().children({"net": net}, ["net", "[25]"], 3)[0][-1]
    assert mask["isOdd"]
    assert "not moved by .to()" in mask["details"]


def test_only_changes_are_sent_and_moves_are_seen_even_unmentioned(gpu):
    inventory, variables = Inventory(), {"net": nn.Linear(2, 2), "still": torch.ones(1), "gone": torch.ones(1)}
    assert refresh(inventory, variables, None)["moves"] == []
    variables["net"].to(gpu)
    variables |= {"made": torch.ones(1, device=gpu), "plain": torch.ones(1), "gone": 0}
    update = refresh(inventory, variables, "set_up()")
    assert sorted(row["name"] for row in update["rows"]) == ["made", "net", "plain"]
    assert update["removed"] == ["gone"]
    assert update["moves"] == [
        {"name": "net", "from": ["cpu"], "to": ["cuda:0"]},
        {"name": "made", "from": [], "to": ["cuda:0"]},
    ]
    assert refresh(inventory, variables)["moves"] == []


def test_a_short_turn_starts_with_what_the_cell_mentions_and_starves_nothing():
    inventory, variables = Inventory(), {name: nn.Linear(1, 1) for name in "abcd"}
    refresh(inventory, variables)
    for net in variables.values():
        net.to("meta")
    inventory.begin(variables, "c.to('meta')")
    turns = [inventory.advance(variables, 0)]
    for _ in range(3):
        inventory.begin(variables, "")
        turns.append(inventory.advance(variables, 0))
    assert [[row["name"] for row in turn["rows"]] for turn in turns] == [["c"], ["a"], ["b"], ["d"]]
    assert [len(turn["moves"]) for turn in turns] == [1, 0, 0, 0]  # the later cells moved nothing


def test_looking_runs_no_user_code_and_keeps_nothing_alive():
    calls = []

    class Touchy(nn.Linear):
        def __repr__(self):
            return calls.append("repr") or ""

        def extra_repr(self):
            return calls.append("extra_repr") or ""

        @property
        def device(self):
            return calls.append("device")

    inventory, variables = Inventory(), {"net": nn.Sequential(Touchy(1, 1))}
    weight = weakref.ref(variables["net"][0].weight)
    refresh(inventory, variables)
    assert inventory.children(variables, ["net"], 10)[0]
    assert gc.isenabled()
    variables.clear()
    gc.collect()
    assert (calls, weight()) == ([], None)


def test_one_unreadable_object_costs_only_its_row(monkeypatch, caplog):
    monkeypatch.setattr(inventories, "row_of", lambda name, value: 1 / 0 if name == "bad" else row_of(name, value))
    inventory, variables = Inventory(), {"bad": torch.ones(1), "good": torch.ones(1)}
    for _ in range(2):
        refresh(inventory, variables)
    assert list(inventory.rows) == ["good"]
    assert caplog.text.count("could not list `bad`") == 1
