# A node with SQLite, and an Orthanc that sends to it, is fetched from and takes the results. In this folder:
#
#     (umask 077 && echo "ORTHANC_PASSWORD=$(openssl rand -hex 16)" > .env)
#     docker compose up --build --detach
#
# Orthanc's page is http://127.0.0.1:8042, for the user "orthanc". docs/deployment.md has the rest.

x-confined: &confined
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  logging:
    driver: local  # which rotates

services:
  node:
    <<: *confined
    build:
      context: ../..
      dockerfile: docker/Dockerfile
    ports:
      - "127.0.0.1:11112:11112"
      - "127.0.0.1:8112:8112"
      - "127.0.0.1:9112:9112"
    volumes:
      - data:/var/lib/dicomnode
      - ./dicomnode.toml:/etc/dicomnode/dicomnode.toml:ro
    networks:
      dicom:
        ipv4_address: 172.29.112.10

  orthanc:
    <<: *confined
    build:
      context: ../..
      dockerfile: docker/with-orthanc/orthanc.Dockerfile
    environment:
      ORTHANC_PASSWORD: ${ORTHANC_PASSWORD:?Put one into .env, as the top of compose.yaml shows}
    ports:
      - "127.0.0.1:8042:8042"
    volumes:
      - orthanc:/var/lib/orthanc
      - ./orthanc.json:/etc/orthanc.json:ro
    networks:
      dicom:
        ipv4_address: 172.29.112.11

volumes:
  data:
  orthanc:

# The node and Orthanc admit each other by address. Change these together with dicomnode.toml and orthanc.json.
networks:
  dicom:
    ipam:
      config:
        - subnet: 172.29.112.0/24
          gateway: 172.29.112.1
