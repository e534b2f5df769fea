# A node that receives and sends, PostgreSQL, and workers that compute. In this folder:
#
#     (umask 077 && echo "POSTGRES_PASSWORD=$(openssl rand -hex 16)" > .env)
#     docker compose up --build --detach
#
# WORKERS in .env is their number. docs/deployment.md has the rest.

x-dicomnode: &dicomnode
  build:
    context: ../..
    dockerfile: docker/Dockerfile
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  logging:
    driver: local  # which rotates
  environment:
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?Put one into .env, as the top of compose.yaml shows}
  volumes:
    - data:/var/lib/dicomnode
    - ./dicomnode.toml:/etc/dicomnode/dicomnode.toml:ro

services:
  postgres:
    image: postgres:15-bookworm
    restart: unless-stopped
    stop_grace_period: 60s
    logging:
      driver: local
    environment:
      POSTGRES_USER: dicomnode
      POSTGRES_DB: dicomnode
      POSTGRES_PASSWORD: *password
    volumes:
      - catalog:/var/lib/postgresql/data
    networks: [database]
    healthcheck:
      # Over TCP: while the image creates the database, a temporary server answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=dicomnode]
      interval: 5s
      start_period: 60s

  node:
    <<: *dicomnode
    depends_on:
      postgres:
        condition: service_healthy
    ports:
      - "127.0.0.1:11112:11112"
      - "127.0.0.1:8112:8112"
      - "127.0.0.1:9112:9112"
    networks: [dicom, database]

  worker:
    <<: *dicomnode
    command: [worker]
    # A worker refuses a folder and a database that no node has set up.
    depends_on:
      node:
        condition: service_healthy
    # It has no port to ask. The node's /health and /metrics tell of the workers.
    healthcheck:
      disable: true
    networks: [database]
    deploy:
      replicas: ${WORKERS:-2}

volumes:
  data:
  catalog:

networks:
  database:
    internal: true
  # The node admits the host by the gateway's address. Change it together with dicomnode.toml.
  dicom:
    ipam:
      config:
        - subnet: 172.29.113.0/24
          gateway: 172.29.113.1
