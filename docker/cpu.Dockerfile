# docker build -f docker/cpu.Dockerfile -t tassel-edge .
FROM python:3.14-slim
RUN apt-get update && apt-get install -y --no-install-recommends make && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/tassel-edge
COPY . .
RUN PIP_NO_CACHE_DIR=1 make install

RUN useradd --create-home --uid 10001 tassel
USER tassel
ENV PATH=/opt/tassel-edge/.venv/bin:$PATH
WORKDIR /data
CMD ["tassel-bench", "--list-backends"]
