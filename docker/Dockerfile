# From the root of a clone. docs/deployment.md says how to run the images, and how far they are checked.
#
#     docker build -f docker/Dockerfile -t dicomnode:cpu .
#     docker build -f docker/Dockerfile -t dicomnode:cuda --build-arg TORCH_INDEX=https://pypi.org/simple .

FROM debian:bookworm-slim AS base
# Without libgomp1, numba falls back from OpenMP to a thread pool of its own, which no test uses.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY constraints.txt ./
# PyPI's PyTorch brings the CUDA libraries as dependencies, so both images have one base. Only PyTorch itself is
# taken from this index, which need not have the other pinned versions.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python3 -m venv /opt/dicomnode \
    && /opt/dicomnode/bin/pip install --no-cache-dir --constraint constraints.txt \
        --no-deps --index-url "$TORCH_INDEX" torch
COPY . ./
RUN /opt/dicomnode/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM base
RUN groupadd --gid 10001 dicomnode \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/dicomnode --shell /usr/sbin/nologin dicomnode \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/dicomnode
COPY --from=build /opt/dicomnode /opt/dicomnode
# The home holds the data folder and the caches of numba and matplotlib. Nothing else but /tmp is written.
ENV PATH=/opt/dicomnode/bin:$PATH \
    HOME=/var/lib/dicomnode \
    DICOMNODE_CONFIG=/etc/dicomnode/dicomnode.toml
USER 10001:10001
WORKDIR /var/lib/dicomnode
VOLUME /var/lib/dicomnode
EXPOSE 11112 8112 9112
# It needs [monitoring] on port 9112. Unlike urllib, http.client ignores the proxy that Docker may set.
HEALTHCHECK --interval=15s --timeout=10s --start-period=120s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9112); c.request('GET', '/health'); r = c.getresponse(); print(r.read().decode()); raise SystemExit(r.status != 200)"]
ENTRYPOINT ["dicomnode"]
CMD ["serve"]
