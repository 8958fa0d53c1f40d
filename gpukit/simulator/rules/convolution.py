"""Convolution picks a backend from its input's device, and each backend words the mismatch its own way."""

import torch
from torch import Tensor

from gpukit.simulator.rules.checks import Call, Refused, generated, place
from gpukit.simulator.rules.operator_data import Kernel
from gpukit.simulator.tags import scalar_name

_SLOW_KERNELS = {
    "Slow2d": "wrapper_CUDA___slow_conv2d_forward",
    "SlowDilated2d": "wrapper_CUDA__slow_conv_dilated2d",
    "SlowDilated3d": "wrapper_CUDA__slow_conv_dilated3d",
    "SlowTranspose2d": "wrapper_CUDA_slow_conv_transpose2d",
    "SlowTranspose3d": "wrapper_CUDA__slow_conv_transpose3d",
}


def _type(tensor: Tensor) -> str:
    return f"torch.{'cuda.' * tensor.is_meta}{scalar_name(tensor.dtype)}Tensor"


def _cpu_backend(call: Call) -> str:
    """The backend that this host picks for a CPU input."""
    tensors = [
        None if call[name] is None else getattr(call[name], "values_on_cpu", call[name])
        for name in ("input", "weight", "bias")
    ]
    options = [call[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")]
    return str(torch._C._select_conv_backend(*tensors, *options).name)  # type: ignore[attr-defined]


def check(call: Call) -> None:
    given = call["input"]
    backend = "Cudnn" if given.is_meta else _cpu_backend(call)
    if backend == "Empty":
        return
    if backend in ("Cudnn", "Mkldnn"):
        for name in ("weight", "bias"):
            if call[name] is not None and _type(call[name]) != _type(given):
                ending = f" or input should be a MKLDNN tensor and {name} is a dense tensor" * (backend == "Mkldnn")
                raise Refused(
                    f"Input type ({_type(given)}) and {name} type ({_type(call[name])}) should be the same{ending}"
                )
    if backend == "Slow3d":
        raise Refused(
            "Could not run 'aten::slow_conv3d_forward' with arguments from the 'CUDA' backend.", NotImplementedError
        )
    cudnn = f"wrapper_CUDA__cudnn_convolution{'_transpose' * call['transposed']}"
    wrapper = cudnn if place(given) != "cpu" else _SLOW_KERNELS.get(backend, _SLOW_KERNELS["Slow2d"])
    generated(call, Kernel(checked=True, wrapper=wrapper))
