# From the repository's root:
#   docker build -f server/deploy/Dockerfile -t wdcp-server:0.2.0 .
#   docker run -p 7411:7411 --stop-timeout 30 -v wdcp:/var/lib/wdcp -v /etc/wdcp:/etc/wdcp:ro \
#     wdcp-server:0.2.0 --tls-cert /etc/wdcp/tls.crt --tls-key /etc/wdcp/tls.key \
#     --tokens /etc/wdcp/tokens
# User or group 10001 must be able to read those three files.
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY wdcp wdcp
COPY server/wdcp_server server/wdcp_server
RUN python -m venv /opt/wdcp && /opt/wdcp/bin/pip install --no-cache-dir ".[server,s3,gcs,azure]"

FROM python:3.11-slim
RUN groupadd --gid 10001 wdcp \
    && useradd --no-log-init --uid 10001 --gid 10001 --home-dir /var/lib/wdcp wdcp \
    && install -d -o 10001 -g 10001 /var/lib/wdcp /var/cache/wdcp
COPY --from=build /opt/wdcp /opt/wdcp
ENV PATH=/opt/wdcp/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/wdcp \
    WDCP_SERVER_STORE=/var/lib/wdcp/runs \
    WDCP_SERVER_LISTEN=0.0.0.0:7411
USER 10001:10001
VOLUME /var/lib/wdcp
EXPOSE 7411
ENTRYPOINT ["wdcp-server"]
