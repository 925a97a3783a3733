# podman build -t joiner:0.1.0 .                       Joiner's binaries and nothing else
# podman build -t joiner:0.1.0-exec --target exec .    with sh, curl and jq for a provider's script

FROM rust:1.95-trixie AS build
WORKDIR /src
COPY . .
# Shown in the metric karpenter_build_info.
ARG JOINER_COMMIT
# The sandbox has no place in a cluster, and would bring a second TLS library into every binary.
RUN cargo build --release --locked $(ls bins | grep -v sandbox | sed 's/^/--package=/')
# The binaries, and the few shared libraries that they load.
RUN mkdir -p /out/bin /out/root \
    && find target/release -maxdepth 1 -type f -executable -name 'joiner*' -exec cp {} /out/bin \; \
    && ldd /out/bin/joiner | grep -o '/[^ ]*' | xargs cp --parents --dereference -t /out/root

FROM debian:trixie-slim AS exec
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl jq \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /out/bin /usr/local/bin
# The one place that the chart leaves writable.
ENV HOME=/tmp
USER 65532:65532
ENTRYPOINT ["joiner"]

FROM scratch
COPY --from=build /out/root /
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin /usr/local/bin
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["joiner"]
