"""Chooses the device and the kernels."""

import logging

import torch

from baton.kernels import sampling
from baton.kernels.interface import Backend
from baton.kernels.reference import ReferenceBackend
from baton_proto.errors import StartupError
from baton_proto.settings import EngineSettings, WorkerSettings

logger = logging.getLogger(__name__)


def select_device(settings: EngineSettings) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise StartupError(f"--device cuda was asked for, but {_why_no_gpu()}")
    wanted = settings.device != "cpu" and settings.kernel_backend != "cpu"
    return torch.device("cuda" if wanted and torch.cuda.is_available() else "cpu")


def select_backend(settings: WorkerSettings, dtype: torch.dtype) -> Backend:
    if not _uses_cpu_kernels(settings):
        logger.warning("using the reference kernels, a slower path: %s", _why_kernels(settings))
        return ReferenceBackend(select_device(settings), dtype)

    # Imported here because Numba is slow to import, and a GPU worker needs none of it.
    from baton.kernels.cpu.backend import CpuBackend
    from baton.kernels.cpu.cores import CoreBoard

    fd = settings.core_board_fd
    board = None if fd is None else CoreBoard(fd, settings.core_board_seat)
    return CpuBackend(dtype, threads=settings.cpu_threads, board=board)


def select_sampler(settings: EngineSettings) -> sampling.Sampler:
    if not _uses_cpu_kernels(settings):
        return sampling.sample

    from baton.kernels.cpu.sampling import sample

    return sample


def torch_threads(settings: EngineSettings) -> int:
    """The size of torch's own pool. Beside the CPU kernels' threads, it could only spin."""
    return 1 if _uses_cpu_kernels(settings) else settings.cpu_threads or torch.get_num_threads()


def describe(settings: EngineSettings) -> dict[str, str]:
    """The device and the kernels that a worker would use, and why. Loads no model."""
    device = select_device(settings)
    if settings.device != "auto":
        why_device = f"--device {settings.device} was asked for"
    elif settings.kernel_backend == "cpu":
        why_device = "the kernels that were asked for run on the CPU"
    else:
        why_device = "there is a GPU" if device.type == "cuda" else _why_no_gpu()

    if _uses_cpu_kernels(settings):
        from baton.kernels.cpu.backend import CpuBackend

        dtype = torch.bfloat16 if settings.dtype == "auto" else getattr(torch, settings.dtype)
        kernels = CpuBackend(dtype, threads=settings.cpu_threads).description
    else:
        kernels = ReferenceBackend(device, torch.float32).description
    return {
        "device": f"cuda ({torch.cuda.get_device_name(device)})"
        if device.type == "cuda"
        else "cpu",
        "kernels": kernels,
        "why": f"{why_device}; {_why_kernels(settings)}",
    }


def _uses_cpu_kernels(settings: EngineSettings) -> bool:
    return settings.kernel_backend != "reference" and select_device(settings).type == "cpu"


def _why_kernels(settings: EngineSettings) -> str:
    if settings.kernel_backend != "auto":
        return f"--kernel-backend {settings.kernel_backend} was asked for"
    if _uses_cpu_kernels(settings):
        return "the tuned kernels are the fastest on a CPU"
    return "there are no tuned kernels for CUDA"


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return "torch finds no GPU"
