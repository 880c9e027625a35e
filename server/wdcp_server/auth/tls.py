"""The server's TLS credentials, which can be renewed while it runs."""

import grpc

from wdcp.errors import UsageError
from wdcp.repository.grpc.tls import read_authorities, read_identity
from wdcp_server.logs import logger


def tls_credentials(certificate: str, key: str, client_ca: str) -> grpc.ServerCredentials:
    """Build credentials that reread the files for each connection, so renewal needs no restart."""

    def read() -> tuple[list[tuple[bytes, bytes]], bytes | None]:
        identity = read_identity(certificate, key, ("--tls-cert", "--tls-key"))
        return [identity], read_authorities(client_ca, "--client-ca") if client_ca else None

    if not (certificate or key):
        raise UsageError("--client-ca needs --tls-cert and --tls-key.")
    current, problem = read(), ""

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        nonlocal current, problem
        try:
            before, current, problem = current, read(), ""
        except UsageError as error:
            if problem != str(error):
                logger.error("%s The earlier certificate stays in use.", error)
            problem = str(error)
            return None
        return None if current == before else grpc.ssl_server_certificate_configuration(*current)

    first = grpc.ssl_server_certificate_configuration(*current)
    return grpc.dynamic_ssl_server_credentials(first, renewed, bool(client_ca))
