# On the Jetson: docker build -f docker/jetpack6.Dockerfile -t tassel-edge:jetpack6 .
FROM nvcr.io/nvidia/l4t-jetpack:r36.4.0
RUN apt-get update && apt-get install -y --no-install-recommends make python3-numpy python3-venv \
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
