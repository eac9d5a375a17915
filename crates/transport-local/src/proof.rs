//! Proves by a real write that one GPU reaches another. On a host whose PCIe switches drop peer traffic, mapping
//! succeeds and the writes vanish.
//!
//! Each function returns two nested results, as those of [`sharing`](crate::sharing) do.

use disagg_core::{Result, ensure};
use disagg_memory::Region;
use disagg_transport::same_host::Channel;
use disagg_transport::{LinkSetup, Relay, blocking};

use crate::sharing::{map, share};

const BYTES: usize = 4096;
const PATTERN: u8 = 0xa5;

/// The sender's side.
pub(crate) async fn write(channel: &Channel, relay: &mut Relay, setup: &LinkSetup) -> Result<Result<()>> {
    if !are_two_gpus(relay, setup).await? {
        return Ok(Ok(()));
    }
    let mapped = map(channel, relay, setup.device).await?;
    let filled =
        blocking(move || mapped?.into_iter().try_for_each(|probe| probe.ready().fill(PATTERN))).await;
    relay.send(&filled)?;
    relay.receive().await
}

/// The receiver's side.
pub(crate) async fn check(channel: &Channel, relay: &mut Relay, setup: &LinkSetup) -> Result<Result<()>> {
    if !are_two_gpus(relay, setup).await? {
        return Ok(Ok(()));
    }
    let device = setup.device;
    let cleared = blocking(move || {
        let probe = Region::allocate(device, BYTES as u64)?.ready();
        probe.fill(0)?;
        Ok(probe)
    });
    let probe = share(channel, relay, cleared.await).await?;
    let filled: Result<()> = relay.receive().await?;
    let verdict = blocking(move || {
        let probe = probe?;
        filled?;
        let mut found = [0; BYTES];
        probe.read(0, &mut found)?;
        ensure!(
            found == [PATTERN; BYTES],
            Device,
            "the one GPU's writes to the other are lost; check the IOMMU, and ACS on the PCIe switches"
        );
        Ok(())
    });
    let verdict = verdict.await;
    relay.send(&verdict)?;
    Ok(verdict)
}

async fn are_two_gpus(relay: &mut Relay, setup: &LinkSetup) -> Result<bool> {
    if !setup.device.is_gpu() || !setup.peer_on_gpu {
        return Ok(false);
    }
    let ours = setup.device.pci_address()?;
    relay.send(&ours)?;
    Ok(relay.receive::<Option<String>>().await? != ours)
}
