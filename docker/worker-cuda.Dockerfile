# A worker for NVIDIA GPUs. The base image has nvcc, for kernels that FlashInfer has not prebuilt.
ARG CUDA_BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${CUDA_BASE}

WORKDIR /usr/src/baton
ENV PATH=/opt/baton/bin:${PATH}
COPY docker docker
# Triton compiles a launcher in C for each kernel.
RUN sh docker/rdma.sh gcc g++ python3-dev

COPY pyproject.toml requirements.lock ./
RUN sh docker/install.sh --requirements pyproject.toml --extra cuda --extra redis

# FlashInfer's prebuilt kernels, for all GPUs. "--mode minimal --sm sm90a" takes only Hopper's.
ARG FLASHINFER_KERNELS="--mode all"
RUN PIP_NO_CACHE_DIR=1 flashinfer install-jit-cache-wheel --cuda-version 13.0 ${FLASHINFER_KERNELS}
# The trtllm-gen kernels, which only B200 and B300 use. An empty value leaves them out.
ARG FLASHINFER_CUBINS=1
RUN [ -z "${FLASHINFER_CUBINS}" ] || PIP_NO_CACHE_DIR=1 flashinfer install-cubin-wheel

COPY . .
RUN sh docker/install.sh --no-deps .

ENV HOME=/var/cache/baton
WORKDIR /var/cache/baton
USER 10001:10001
EXPOSE 30000 30001
ENTRYPOINT ["baton"]
CMD ["worker"]
