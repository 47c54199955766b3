# From the repository's root:
#   docker build -f deploy/Dockerfile -t shardwell .
#   docker build -f deploy/Dockerfile -t shardwell:cuda --build-arg EXTRAS=cuda12 \
#     --build-arg BASE=nvidia/cuda:12.6.3-runtime-ubuntu24.04 .
# EXTRAS=train adds PyTorch and the trainer, for an image that also runs workers.
ARG BASE=ubuntu:24.04
FROM ${BASE}

# KubeRay's own probes call wget. The base image's tag pins the versions.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv tini wget \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/shardwell \
    && useradd --uid 7400 --create-home --no-log-init shardwell \
    && install -d -o shardwell -g shardwell /state
ENV PATH=/opt/shardwell/bin:$PATH \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    RAY_worker_niceness=0 \
    RAY_memory_monitor_refresh_ms=0

ARG EXTRAS=""
COPY pyproject.toml README.md /src/
COPY ps /src/ps
COPY deploy/node.sh /opt/shardwell/bin/
# Ray's "default" extra has the job server and the health endpoints that KubeRay uses.
RUN pip install --no-cache-dir "/src${EXTRAS:+[$EXTRAS]}" "ray[default]==2.61.0"

USER 7400:7400
WORKDIR /home/shardwell
# A Ray head asks cloud metadata services where it runs unless this file exists.
RUN echo '{}' >ray_bootstrap_config.yaml

EXPOSE 6379 7400 7401 7500 7501
ENTRYPOINT ["tini", "--"]
CMD ["shardwell", "--help"]
