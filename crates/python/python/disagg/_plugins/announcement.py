"""What an engine's first rank logs once its transceiver has started."""

from logging import Logger

from disagg import Transceiver


def announce(log: Logger, transceiver: Transceiver, identity: str, how_to_leave_loopback: str) -> None:
    endpoint = endpoint_of(transceiver)
    transports = ", ".join(transceiver.transports())
    log.info("The transceiver is at %s, with the transports %s, and model identity %s", endpoint, transports, identity)
    if endpoint.startswith(("127.", "[::1]", "localhost:")):
        reach = "Only servers on this host can exchange caches with this one."
        log.warning("%s Between hosts or pods, %s.", reach, how_to_leave_loopback)


def endpoint_of(transceiver: Transceiver) -> str:
    return str(transceiver.params().to_dict()["ctx_info_endpoint"])
