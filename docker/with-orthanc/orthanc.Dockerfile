# Debian's Orthanc, which is the one that the tests run against.
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends orthanc \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o orthanc -g orthanc -m 700 /var/lib/orthanc
USER orthanc
VOLUME /var/lib/orthanc
EXPOSE 4242 8042
ENTRYPOINT ["/usr/sbin/Orthanc"]
CMD ["/etc/orthanc.json"]
