//! One trial mapping: the receiver offers regions, and the sender maps them or says why it cannot.
//!
//! Each function returns two nested results. An outer error means that the link has failed. An inner one means only
//! that this trial has, and both ends get it.

use disagg_core::{Result, error};
use disagg_memory::{Descriptor, Device, Export, Region};
use disagg_transport::same_host::Channel;
use disagg_transport::{Relay, blocking};
use tokio::runtime::Handle;

/// Files are fetched one at a time, so that a pool of thousands of chunks never has more than one open.
const NEXT_FILE: u8 = b'n';
const FILE: u8 = b'f';
const ENOUGH: u8 = b'e';

/// The receiver's side: describes `regions`, and passes their files as the sender asks for them.
pub(crate) async fn offer(
    channel: &Channel,
    relay: &mut Relay,
    regions: Result<Vec<Region>>,
) -> Result<Result<()>> {
    let exports =
        blocking(move || regions?.iter().map(Region::export).collect::<Result<Vec<Export>>>()).await;
    let descriptors =
        exports.as_ref().map(|exports| Vec::from_iter(exports.iter().map(|export| &export.descriptor)));
    relay.send(&descriptors)?;
    let mut files = exports.into_iter().flatten().flat_map(|export| export.files);
    while channel.receive().await?.0 == NEXT_FILE {
        let file = match files.next() {
            Some(Ok(file)) => Some(file),
            Some(Err(error)) => {
                tracing::warn!("cannot share the cache: {error}");
                None
            }
            None => None,
        };
        channel.send(FILE, file).await?;
    }
    relay.receive().await
}

/// Offers one region, and gives it back if the sender has mapped it.
pub(crate) async fn share(
    channel: &Channel,
    relay: &mut Relay,
    region: Result<Region>,
) -> Result<Result<Region>> {
    let mapped = offer(channel, relay, region.clone().map(|region| vec![region])).await?;
    Ok(mapped.and(region))
}

/// The sender's side: maps what the receiver offers, and tells it whether that worked.
pub(crate) async fn map(channel: &Channel, relay: &mut Relay, device: Device) -> Result<Result<Vec<Region>>> {
    let descriptors: Result<Vec<Descriptor>> = relay.receive().await?;
    let files = channel.clone();
    let runtime = Handle::current();
    let fetch = async move || {
        files.send(NEXT_FILE, None).await?;
        let (_, file) = files.receive().await?;
        file.ok_or_else(|| error!(Unavailable, "a file of the shared memory did not arrive"))
    };
    let import = move |descriptor| Region::import(&descriptor, device, &mut || runtime.block_on(fetch()));
    let regions = blocking(move || descriptors?.into_iter().map(import).collect::<Result<Vec<_>>>()).await;
    channel.send(ENOUGH, None).await?;
    relay.send(&regions.as_ref().map(drop))?;
    Ok(regions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_messages_are_as_the_golden_file_has_them() {
        let file = include_str!("../tests/golden/wire-v2.json");
        disagg_testkit::golden::messages::<Result<Vec<Descriptor>>>(file, "regions");
    }
}
