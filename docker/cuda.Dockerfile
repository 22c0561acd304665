# docker build -f docker/cuda.Dockerfile -t tassel-edge:cuda .
# The CUDA libraries are installed as wheels, so the base image only exposes the host's driver.
FROM nvidia/cuda:13.0.1-base-ubuntu24.04
RUN apt-get update && apt-get install -y --no-install-recommends make python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/tassel-edge
COPY . .
# ONNX Runtime's TensorRT provider requires TensorRT 10, which requires this image's older Python.
RUN PIP_NO_CACHE_DIR=1 make install-gpu TENSORRT='tensorrt-cu13<11'

RUN useradd --create-home --uid 10001 tassel && install -d -o tassel /home/tassel/.cache
USER tassel
ENV PATH=/opt/tassel-edge/.venv/bin:$PATH
WORKDIR /data
CMD ["tassel-bench", "--list-backends"]
