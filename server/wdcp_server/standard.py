"""gRPC's standard health and reflection services."""

import logging
from collections.abc import Callable

import grpc

from wdcp_server.gate import SERVICE

logger = logging.getLogger("wdcp.server")


def add_standard_services(server: grpc.Server) -> Callable[[], None]:
    """Return the function that reports the server as no longer serving."""
    try:
        from grpc_health.v1 import health, health_pb2, health_pb2_grpc
        from grpc_reflection.v1alpha import reflection
    except ImportError:
        logger.info("Health checks and reflection are off. They need wdcp's `server` extra.")
        return lambda: None
    checks = health.HealthServicer()
    checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    return lambda: checks.enter_graceful_shutdown()
