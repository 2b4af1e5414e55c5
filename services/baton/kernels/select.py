"""Chooses the device, the kernel backend and the sampler from a worker's settings."""

import logging
import os
import shutil
import sysconfig
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import torch

from baton.kernels import driver, sampling
from baton.kernels.cpu.cores import BusyWorkers, CoreClaims, usable_cores
from baton.kernels.cuda.trials.results import Gpu, ResultCache
from baton.kernels.interface import KernelBackend
from baton.kernels.reference import ReferenceBackend
from baton_common.errors import StartupError
from baton_common.settings import EngineSettings, WorkerSettings

logger = logging.getLogger(__name__)


def select_device(settings: EngineSettings, rank: int = 0) -> torch.device:
    """Returns this rank's device.

    Raises `StartupError` if there is a GPU that cannot be used as the settings ask, rather than
    silently choosing something far slower.
    """
    wants_gpu = driver.wants_gpu(settings)
    if wants_gpu and not torch.cuda.is_available() and (found := driver.find_driver()):
        build = driver.TorchBuild(torch.__version__, torch.version.cuda)
        raise driver.unusable_gpu_error(found, build)
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise StartupError(f"--device cuda was asked for, but {_why_no_gpu()}")
    if settings.kernel_backend == "cuda":
        _check_cuda_kernels(settings)
    if not (wants_gpu and torch.cuda.is_available()):
        return torch.device("cpu")
    ranks_per_node = settings.parallel_config.ranks_per_node
    last_gpu = settings.base_gpu_id + ranks_per_node - 1
    if last_gpu >= torch.cuda.device_count():
        raise StartupError(
            f"{settings.parallel_config} from --base-gpu-id {settings.base_gpu_id} needs GPU "
            f"{last_gpu}, but there are {torch.cuda.device_count()} GPUs, numbered from 0"
        )
    if settings.kernel_backend == "auto" and (problem := _why_no_triton(settings)):
        raise StartupError(
            f"The CUDA kernels cannot run here: {problem}. To serve without them, and far more "
            "slowly, pass --kernel-backend reference or --device cpu."
        )
    return torch.device("cuda", settings.base_gpu_id + rank % ranks_per_node)


def select_backend(settings: WorkerSettings, dtype: torch.dtype, rank: int = 0) -> KernelBackend:
    """Creates this rank's kernel backend."""
    kernels, why = _choose_kernels(settings)
    if kernels == "reference":
        logger.warning("using the reference kernels, a slower path: %s", why)
    fd, local_rank = settings.busy_flags_fd, rank % settings.parallel_config.ranks_per_node
    busy_workers = None
    if kernels == "cpu" and fd is not None:
        busy_workers = BusyWorkers(fd, settings.busy_flags_index + local_rank)
    return _create_backend(kernels, settings, select_device(settings, rank), dtype, busy_workers)


def select_shared_device(settings: WorkerSettings, rank: int) -> CoreClaims | None:
    """Returns the claims of the DP group that `rank` leads, if it shares cores with others."""
    if settings.busy_flags_fd is None or _choose_kernels(settings)[0] != "cpu":
        return None
    index = settings.busy_flags_index + rank % settings.parallel_config.ranks_per_node
    threads = _threads_per_rank(settings) * settings.tp_size
    return CoreClaims(settings.busy_flags_fd, index, num_threads=threads, num_cores=usable_cores())


def select_sampler(settings: EngineSettings) -> sampling.Sampler:
    """Returns the sampler that belongs to the selected kernel backend."""
    kernels, _ = _choose_kernels(settings)
    if kernels == "cpu":
        from baton.kernels.cpu import sampling as cpu_sampling

        return cpu_sampling.CpuSampler()
    if kernels == "cuda":
        from baton.kernels.cuda import sampling as cuda_sampling

        return cuda_sampling.sample
    return sampling.sample


def check_sampler(settings: EngineSettings, backend: KernelBackend, vocab_size: int) -> None:
    """Runs the trial of the CUDA sampler, if that is selected, and records it with the backend."""
    if _choose_kernels(settings)[0] == "cuda":
        from baton.kernels.cuda.backend import CudaBackend
        from baton.kernels.cuda.sampling_trial import try_sampler

        assert isinstance(backend, CudaBackend)
        try_sampler(backend.selector, vocab_size)


def torch_threads(settings: EngineSettings) -> int:
    """Returns the size for torch's thread pool.

    Only the reference backend computes with it. Next to the other backends, its threads would only
    spin.
    """
    return _threads_per_rank(settings) if _choose_kernels(settings)[0] == "reference" else 1


def describe_selection(settings: EngineSettings) -> dict[str, str]:
    """Reports the device and the kernels that a worker would use, and why, without a model."""
    device = select_device(settings)
    if settings.device != "auto":
        why_device = f"--device {settings.device} was asked for"
    elif settings.kernel_backend == "cpu":
        why_device = "the kernels that were asked for run on the CPU"
    else:
        why_device = "there is a GPU" if device.type == "cuda" else _why_no_gpu()

    kind, why_kernels = _choose_kernels(settings)
    dtype = torch.bfloat16 if settings.dtype == "auto" else getattr(torch, settings.dtype)
    kernels = _create_backend(kind, settings, device, dtype).description
    name = f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"
    return {"device": name, "kernels": kernels, "why": f"{why_device}; {why_kernels}"}


def describe_trials(settings: EngineSettings) -> dict[str, str]:
    """Reports the cached results of this GPU's kernel trials, with a line for each shape."""
    if _choose_kernels(settings)[0] != "cuda":
        return {}
    cache, lines = ResultCache(Gpu.of(select_device(settings))), defaultdict(list)
    for record in cache.records():
        lines[record.operation].append(f"{record.shape}: {record.describe()}")
    if not lines:
        return {"results": "none yet; a worker tries the kernels of its model when it starts"}
    facts = {operation: "\n".join(each) for operation, each in lines.items()}
    return facts | {"cache": f"{cache.folder}; delete it to repeat the trials"}


def _threads_per_rank(settings: EngineSettings) -> int:
    """Divides the node's cores among its ranks, which all compute at the same time."""
    num_threads = settings.cpu_threads or usable_cores()
    return max(1, num_threads // settings.parallel_config.ranks_per_node)


def _create_backend(
    kernels: str,
    settings: EngineSettings,
    device: torch.device,
    dtype: torch.dtype,
    busy_workers: BusyWorkers | None = None,
) -> KernelBackend:
    """Imports only the backend that is used: Numba is slow to import, and Triton is optional."""
    if kernels == "cpu":
        from baton.kernels.cpu.backend import CpuBackend

        return CpuBackend(dtype, threads=_threads_per_rank(settings), busy_workers=busy_workers)
    if kernels == "cuda":
        from baton.kernels.cuda.backend import CudaBackend
        from baton.kernels.cuda.trials.selector import KernelSelector

        return CudaBackend(
            device,
            dtype,
            attention=settings.attention_backend,
            graphs=not settings.disable_decode_cuda_graph,
            max_prefill_graph_size=(
                0 if settings.disable_prefill_cuda_graph else settings.cuda_graph_max_bs_prefill
            ),
            selector=KernelSelector(
                device,
                excluded=settings.exclude_kernels,
                quantizes_activations=not settings.disable_activation_quantization,
            ),
            has_shared_weights=settings.uses_weight_cache,
        )
    return ReferenceBackend(device, dtype)


def _choose_kernels(settings: EngineSettings) -> tuple[str, str]:
    """Returns the name of the kernel backend to use, and the reason for choosing it."""
    device = select_device(settings)
    if settings.kernel_backend != "auto":
        return settings.kernel_backend, f"--kernel-backend {settings.kernel_backend} was asked for"
    if device.type == "cpu":
        return "cpu", "the tuned kernels are the fastest on a CPU"
    return "cuda", "the CUDA kernels are the fastest on a GPU"


def _check_cuda_kernels(settings: EngineSettings) -> None:
    if settings.device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        problem: str | None = "on --device cpu they only run with TRITON_INTERPRET=1, for tests"
    elif settings.device != "cpu" and not torch.cuda.is_available():
        problem = _why_no_gpu()
    else:
        problem = _why_no_triton(settings)
    if problem:
        raise StartupError(f"--kernel-backend cuda was asked for, but {problem}")


def _why_no_triton(settings: EngineSettings) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed; it comes with the extra `cuda`"
    if settings.device == "cpu":  # The interpreter needs neither a GPU nor a compiler.
        return None
    first, count = settings.base_gpu_id, settings.parallel_config.ranks_per_node
    for gpu in range(torch.cuda.device_count())[first : first + count]:
        major, minor = torch.cuda.get_device_capability(gpu)
        if major < 8:
            return f"GPU {gpu} is sm_{major}{minor}, which is below compute capability 8.0"
    return _why_no_compiler()


def _why_no_compiler() -> str | None:
    """Checks what Triton needs for the C extension that it builds at its first launch.

    That launch comes only after the weights have loaded, so this check fails much sooner.
    """
    if (compiler := os.environ.get("CC")) is not None:
        if not shutil.which(compiler):
            return f"Triton needs a C compiler, but CC={compiler!r} is not an executable"
    elif not (shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc or clang, or name one in CC"
    python_include = sysconfig.get_path("include", "posix_prefix")
    extra_includes = (os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH"))
    folders = os.pathsep.join([python_include, *extra_includes]).split(os.pathsep)
    if not any(Path(folder, "Python.h").is_file() for folder in folders if folder):
        return (
            f"Triton needs Python.h, which is not in {python_include}; install Python's headers "
            f"(python{sysconfig.get_python_version()}-dev on Debian and Ubuntu)"
        )
    return None


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return "torch finds no GPU"
