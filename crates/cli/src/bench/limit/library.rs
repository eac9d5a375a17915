//! The limit of a C library, between two processes: one put or write of the whole buffer, or where it has none,
//! its largest sends. There is no pipeline, no plan and no control message.

use std::sync::Arc;
use std::time::{Duration, Instant};

use disagg_transceiver::transport::{
    Address, Direct, Inlet, LinkSetup, Outlet, Payload, Profile, Relay, RingShape, Run, Transport,
};
use disagg_transceiver::{Device, Region, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::{median, rounds};
use crate::bench::all_ranks::AllRanks;
use crate::bench::job::Part;
use crate::bench::token_listener::lost;
use crate::failed;

const LARGEST_SLOT: u64 = 256 << 20;
const MAX_LINKS: usize = 8;

/// On the sender, the time for each count of links.
pub fn transfers(
    all_ranks: &mut AllRanks,
    part: Part,
    transport: &dyn Transport,
    device: Device,
    bytes: u64,
    counts: &[usize],
) -> Result<Vec<Duration>> {
    let runtime = tokio::runtime::Runtime::new().map_err(failed)?;
    let mut pools = Vec::new();
    if part != Part::Onlooker {
        let buffer = Region::allocate_plain(device, bytes)?;
        buffer.fill(1)?;
        pools.push(buffer);
    }
    let pools: Arc<[Region]> = pools.into();

    let mut times = Vec::new();
    // A pair of ranks has one NCCL communicator, where the other libraries have a worker for each stream.
    let most_links = if transport.name() == "nccl" { 1 } else { MAX_LINKS };
    for links in counts.iter().copied().take_while(|&links| links <= most_links) {
        let len = bytes.div_ceil(links as u64);
        let rounds = rounds(bytes);
        let ring = RingShape::new(1, 1, len.div_ceil(len.div_ceil(LARGEST_SLOT)));
        let share = |link: u64| Address { region: 0, offset: (link * len).min(bytes - len) };
        let runs = Vec::from_iter((0..links as u64).map(share).map(|at| Run { from: at, to: at, len }));
        let mut setup = LinkSetup::new(pools.clone(), device, ring);
        let mut outlets = Vec::new();
        let mut inlets = Vec::new();
        let streams = all_ranks.connect(part, links)?;
        runtime.block_on(async {
            for stream in streams {
                // The libraries choose their interfaces by these.
                setup.local_ip = stream.local_addr().map_err(lost)?.ip();
                setup.peer_ip = stream.peer_addr().map_err(lost)?.ip();
                let relay = relay_over(stream).map_err(failed)?;
                match part {
                    Part::Sender => outlets.push(transport.outlet(&setup, relay).await?.into()),
                    _ => inlets.push(transport.inlet(&setup, relay).await?.into()),
                }
            }
            let mut spans = Vec::new();
            for _ in 0..rounds {
                let start = Instant::now();
                let mut work = JoinSet::new();
                for (outlet, run) in outlets.iter().zip(&runs) {
                    work.spawn(send(Arc::clone(outlet), *run));
                }
                for inlet in &inlets {
                    work.spawn(receive(Arc::clone(inlet), len));
                }
                work.join_all().await.into_iter().collect::<Result<()>>()?;
                spans.push(start.elapsed());
            }
            if part == Part::Sender {
                times.push(median(spans));
            }
            Result::<()>::Ok(())
        })?;
        // Neither end closes while the other still works.
        all_ranks.barrier()?;
        runtime.block_on(async { drop((outlets, inlets)) });
    }
    Ok(times)
}

async fn send(outlet: Arc<dyn Outlet>, run: Run) -> Result<()> {
    let payloads = payloads(outlet.profile(), run.len)?;
    if payloads.is_empty() {
        return outlet.write(&[run]).await;
    }
    for payload in payloads {
        outlet.send(0, &payload).await?;
    }
    Ok(())
}

async fn receive(inlet: Arc<dyn Inlet>, len: u64) -> Result<()> {
    for payload in payloads(inlet.profile(), len)? {
        inlet.receive(0, &payload).await?;
    }
    Ok(())
}

/// The chunks that make up `len` bytes; none if the link writes directly.
fn payloads(profile: &Profile, len: u64) -> Result<Vec<Payload>> {
    if profile.direct != Direct::Never {
        return Ok(Vec::new());
    }
    let Some((ring, _)) = &profile.staging else { return Ok(Vec::new()) };
    let size = ring.shape().slot_bytes;
    (0..len)
        .step_by(size as usize)
        .map(|start| ring.slot(0, size.min(len - start)).map(Payload::in_slot))
        .collect()
}

/// Stands in for the control connection.
fn relay_over(stream: std::net::TcpStream) -> std::io::Result<Relay> {
    stream.set_nonblocking(true)?;
    let mut stream = TcpStream::from_std(stream)?;
    let (relay, mut bridge) = Relay::pair();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                bytes = bridge.receive_bytes() => {
                    let Some(bytes) = bytes else { return std::io::Result::Ok(()) };
                    stream.write_all(&[&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat()).await?;
                }
                _ = async { stream.peek(&mut [0]).await } => {
                    let len = stream.read_u32().await?;
                    let mut bytes = Vec::new();
                    (&mut stream).take(len.into()).read_to_end(&mut bytes).await?;
                    let _ = bridge.send_bytes(bytes);
                }
            }
        }
    });
    Ok(relay)
}
