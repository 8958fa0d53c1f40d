"""Solvers and products whose options differ between CUDA and the CPU."""

from typing import Any

import torch
from torch import Tensor

from gpukit.simulator.kernels.overrides import Run, override


@override("linalg_lstsq", "linalg_lstsq.out")
def _least_squares(run: Run, *args: Any, driver: str | None = None, **outputs: Tensor) -> Any:
    __tracebackhide__ = True
    if driver is not None and driver.lower() != "gels":
        raise RuntimeError("torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA")
    return run(*args, driver=driver, **outputs)


@override("_linalg_svd", "_linalg_svd.U")
def _singular_values(run: Run, *args: Any, driver: str | None = None, **outputs: Tensor) -> Any:
    """cuSOLVER's three methods answer the same question as the CPU's one."""
    return run(*args, driver=None if driver in ("gesvd", "gesvdj", "gesvda") else driver, **outputs)


def _eliminated(matrix: Tensor) -> Tensor:
    """L below the diagonal and U on and above it, without pivoting, which only CUDA offers."""
    for step in range(min(matrix.shape[-2:])):
        below, matrix = matrix[..., step + 1 :, step, None] / matrix[..., step, None, step, None], matrix.clone()
        matrix[..., step + 1 :, step + 1 :] -= below * matrix[..., step, None, step + 1 :].clone()
        matrix[..., step + 1 :, step, None] = below
    return matrix


@override("linalg_lu_factor_ex")
def _factors(run: Run, matrix: Tensor, *, pivot: bool = True, **options: Any) -> Any:
    if pivot:
        return run(matrix, **options)
    *batch, rows, columns = matrix.shape
    pivots = torch.arange(1, min(rows, columns) + 1, dtype=torch.int32).repeat(*batch, 1)
    return _eliminated(matrix), pivots, torch.zeros(batch, dtype=torch.int32)


@override("linalg_lu")
def _lu(run: Run, matrix: Tensor, *, pivot: bool = True) -> Any:
    if pivot:
        return run(matrix)
    return tuple(torch.lu_unpack(_eliminated(matrix), torch.empty(0, dtype=torch.int32), unpack_pivots=False))


def _into_dtype(product: Any) -> Any:
    def handler(run: Run, *args: Any, **options: Any) -> Any:
        """`out_dtype=`, which only CUDA has."""
        return product(*(each.to(args[-1]) for each in args[:-1]), **options)

    return handler


for _name in ("addmm", "baddbmm", "bmm", "mm"):
    override(f"{_name}.dtype")(_into_dtype(getattr(torch, _name)))
