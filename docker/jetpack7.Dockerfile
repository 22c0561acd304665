# On the Jetson: docker build -f docker/jetpack7.Dockerfile -t tassel-edge:jetpack7 .
# JetPack 7 has no dedicated image, and runs NVIDIA's generic Arm images. Set TAG to an image whose
# CUDA version is not newer than JetPack's.
ARG TAG=26.03-py3
FROM nvcr.io/nvidia/tensorrt:${TAG}
RUN apt-get update && apt-get install -y --no-install-recommends make python3-opencv python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/tassel-edge
COPY . .
RUN PIP_NO_CACHE_DIR=1 make install-jetson

# On a Jetson, the GPU's device files belong to the video group.
RUN useradd --create-home --uid 10001 --groups video tassel && install -d -o tassel /home/tassel/.cache
USER tassel
ENV PATH=/opt/tassel-edge/.venv/bin:$PATH
WORKDIR /data
CMD ["tassel-bench", "--list-backends"]
