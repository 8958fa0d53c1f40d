"""Checks for lesson 4."""

import io
import zipfile
from typing import Any

import torch
from torch import nn

from gpukit.exercises.trying import need, need_values, on_each_device


def _save_weights(save_weights: Any) -> None:
    model, file = nn.Linear(2, 2).cuda(), io.BytesIO()
    save_weights(model, file)
    weights = torch.load(io.BytesIO(file.getvalue()))
    need(not any(tensor.is_cuda for tensor in weights.values()), "The file asks for a GPU.")
    need(model.weight.is_cuda, "Saving moved the model to the CPU.")
    need_values(weights["weight"], model.weight.cpu())


def _open_anywhere(open_anywhere: Any) -> None:
    saved, foreign = io.BytesIO(), io.BytesIO()
    torch.save({"weight": torch.ones(2, device="cuda:0")}, saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(foreign, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"cuda:0", b"cuda:7"))
    need_values(open_anywhere(io.BytesIO(foreign.getvalue()))["weight"], torch.ones(2))


def _restore(restore: Any) -> None:
    trained, model = nn.Linear(2, 1), nn.Linear(2, 1)
    adam = torch.optim.Adam(trained.parameters())
    trained(torch.ones(2)).sum().backward()
    adam.step()
    optimizer = restore(model, {"model": trained.state_dict(), "optimizer": adam.state_dict()})
    need_values(model.weight, trained.weight.cuda())
    state = optimizer.state.get(model.weight)
    need(state, "The optimizer has no state for the model's parameters.")
    need(state["exp_avg"].is_cuda, "The model is on the GPU, but the optimizer's state is on the CPU.")


def _snapshot(snapshot: Any) -> None:
    def attempt(device: torch.device) -> None:
        model = nn.Linear(2, 2).to(device)
        nn.init.ones_(model.weight)
        kept = snapshot(model)
        nn.init.zeros_(model.weight)
        need(kept["weight"].all(), f"For a model on {device}, the snapshot changes when the model does.")
        need_values(kept["weight"], torch.ones(2, 2))

    on_each_device(attempt)


EXERCISES = (_save_weights, _open_anywhere, _restore, _snapshot)
