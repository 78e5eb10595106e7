# Lacuna with Ray, for the head and for GPU or CPU workers. Build it in a clone:
#   docker build -f configs/launchers/Dockerfile -t REGISTRY/lacuna .
# PyTorch's wheel brings CUDA; the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim
# g++ compiles the fused blocks, and KubeRay's probes call wget. Without libibverbs and its
# providers, NCCL passes over InfiniBand and RoCE in silence, and uses TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
# GKE mounts the driver here; the container toolkit mounts these parts of it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# .dockerignore lets only the source through.
COPY . /tmp/lacuna
RUN pip install --no-cache-dir '/tmp/lacuna[azure,gcs]' && useradd --create-home --uid 1000 lacuna
USER 1000
WORKDIR /home/lacuna
CMD ["lacuna", "doctor"]
