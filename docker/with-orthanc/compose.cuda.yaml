# The node on a GPU. The host needs the NVIDIA Container Toolkit. In this folder:
#
#     docker compose -f compose.yaml -f compose.cuda.yaml up --build --detach

services:
  node:
    build:
      args:
        TORCH_INDEX: https://pypi.org/simple
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
