# Lacuna with Ray, for the head and for GPU or CPU workers. Build it in a clone:
#   docker build -f configs/launchers/Dockerfile -t REGISTRY/lacuna .
# PyTorch's wheel brings CUDA; the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim
# g++ compiles the fused blocks, and KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*
COPY . /tmp/lacuna
RUN pip install --no-cache-dir /tmp/lacuna && useradd --create-home --uid 1000 lacuna
USER 1000
WORKDIR /home/lacuna
CMD ["lacuna", "doctor"]
