//! The traits of a back end.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use disagg_core::planner::Run;
use disagg_core::session::{LinkFacts, Path};
use disagg_core::staging::RingShape;
use disagg_core::{Error, Result, error};
use disagg_memory::{Device, Region};

use crate::entrance::Entrance;
use crate::{Payload, Relay, Ring};

/// Linux lets a socket have 4 MiB in flight, however long the link. At 2 Gbit/s with a round trip of 40 ms, two sockets
/// fill 57% of it, and these 98%.
const SOCKETS_FOR_A_LONG_LINK: u32 = 8;

/// A way to carry bytes between ranks.
///
/// For each pair of ranks the sender calls [`outlet`](Self::outlet) while the receiver calls
/// [`inlet`](Self::inlet), on a tokio runtime. If either fails, the other's future is dropped and the next
/// transport is tried. An [`Unavailable`](disagg_core::ErrorKind::Unavailable) error means that the transport does
/// not apply to this pair. Any other is a fallback, which is logged and counted, or refused in strict mode.
#[async_trait]
pub trait Transport: Send + Sync + 'static {
    /// The name by which settings and peers know it.
    fn name(&self) -> &str;

    /// Says in one line what it finds on this host for a cache on `device`. It may block, to load a library.
    ///
    /// # Errors
    /// Says why it cannot work here, and what to install.
    fn probe(&self, _device: Device) -> Result<String> {
        Ok("needs no library".into())
    }

    /// Does at a rank's start what its links would otherwise do at first contact, such as registering the pools. It may
    /// block. `setup` is that of a link to another host. After an error, each link tries for itself.
    ///
    /// # Errors
    /// What could not be prepared.
    fn prepare(&self, _setup: &LinkSetup) -> Result<()> {
        Ok(())
    }

    /// Makes the sender's end.
    ///
    /// # Errors
    /// Why there is no link; see above for what its kind means.
    async fn outlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Outlet>>;

    /// Makes the receiver's end.
    ///
    /// # Errors
    /// As for [`outlet`](Self::outlet).
    async fn inlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Inlet>>;
}

/// The sender's end of a link. It is dropped only when no call and no copy of ours uses it any more.
#[async_trait]
pub trait Outlet: Send + Sync + 'static {
    /// How it works. It must match the inlet's.
    fn profile(&self) -> &Profile;

    /// Moves a chunk to the same slot of the receiver's ring.
    ///
    /// A one-sided link returns once the bytes are visible there; a two-sided one, once it needs no more than
    /// the slot, which stays as it is until the receiver has the chunk. Calls on one stream never overlap. The future is dropped only when the link is closing.
    /// A quiet stream gets a chunk of one byte every few seconds, if its ring is on the host.
    ///
    /// # Errors
    /// Any breaks the link, and its requests go on over a new one. So does a call that stands still for a quarter of the
    /// transfer timeout.
    async fn send(&self, slot: u32, payload: &Payload) -> Result<()>;

    /// How many bytes a chunk of `len` puts on the link.
    #[doc(hidden)]
    fn wire_bytes(&self, len: u64) -> u64 {
        len
    }

    /// With [`Direct::Mapped`], the receiver's pools.
    fn mapping(&self) -> Option<Arc<[Region]>> {
        None
    }

    /// With [`Direct::Writes`], copies runs from our pools to the receiver's, in any order. It returns once
    /// they are visible there or, with an error, once our pools are no longer read. Several calls may be
    /// under way, and none is dropped before it returns.
    ///
    /// # Errors
    /// Any breaks the link.
    async fn write(&self, _runs: &[Run]) -> Result<()> {
        Err(error!(Unavailable, "this link has no direct writes"))
    }

    /// Resolves once the link is known to be broken, so that it is replaced before a request meets it. It is awaited
    /// for as long as the link lives, on any runtime. Without it, a break shows in the next call.
    async fn broken(&self) -> Error {
        std::future::pending().await
    }

    /// The link is closing: [`write`](Self::write) must not wait for the peer any longer. It must not block.
    fn close(&self) {}
}

/// The receiver's end of a link. It may be dropped before its fence has resolved, once no page waits for that:
/// if the sender can still write its ring then, it must keep that memory.
#[async_trait]
pub trait Inlet: Send + Sync + 'static {
    /// How it works. It must match the outlet's.
    fn profile(&self) -> &Profile;

    /// On a two-sided link, takes the stream's next chunk. It is called only for a chunk that the sender has
    /// ready, in the order of its sends. The future is dropped only when the link is closing.
    ///
    /// # Errors
    /// Any breaks the link.
    async fn receive(&self, _slot: u32, _payload: &Payload) -> Result<()> {
        match self.profile().staging {
            Some((_, Carriage::OneSided)) => Ok(()),
            _ => Err(error!(Invalid, "a two-sided link must implement Inlet::receive")),
        }
    }

    /// As [`Outlet::broken`].
    async fn broken(&self) -> Error {
        std::future::pending().await
    }

    /// Called when the link has closed or broken while the sender could write some pages. It resolves only once the
    /// sender cannot write our pools any more, which may be never. Until then, those pages are not released, and not
    /// granted over a new link.
    async fn fence(&self);
}

/// What an end knows when it makes its link.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LinkSetup {
    /// This rank's cache.
    pub pools: Arc<[Region]>,
    /// Where that is.
    pub device: Device,
    /// Whether the peer's cache is on a GPU.
    pub peer_on_gpu: bool,
    /// Whether both ends allow the sender to write to the receiver's pools.
    pub allow_direct: bool,
    /// Whether both ends' settings name this transport. If not, it must pass over lanes that are slower than
    /// `tcp`, or that expose more than registered memory to the network.
    pub named: bool,
    /// Whether the control connection is encrypted, and with it the [`Relay`]. A link that can encrypt its bytes then
    /// should.
    pub encrypts: bool,
    /// The ring that both ends have agreed on. A link may use fewer streams.
    pub ring: RingShape,
    /// This end of the control connection.
    pub local_ip: IpAddr,
    /// The peer's end of it.
    pub peer_ip: IpAddr,
    /// The ports that it may listen on; `0..=0` for any.
    pub ports: RangeInclusive<u16>,
    /// The rank's own port. A link that is made without a transceiver has none.
    #[doc(hidden)]
    pub entrance: Option<Arc<Entrance>>,
    /// A directory in which ranks of one host find each other, if they share no network namespace.
    #[doc(hidden)]
    pub shared_directory: Option<PathBuf>,
    /// Whether either rank has so many links that this one must be cheap: its ring is small, and it takes one worker.
    #[doc(hidden)]
    pub is_narrow: bool,
    /// Whether both ends allow more sockets than the ring has streams.
    #[doc(hidden)]
    pub allows_more_sockets: bool,
    /// A deeper ring, which both ends have agreed on in case the link is over a network card.
    #[doc(hidden)]
    pub card_ring: Option<RingShape>,
    /// Which choice of network cards to try, since the earlier ones have failed. The best is 0.
    #[doc(hidden)]
    pub card_turn: u32,
}

impl LinkSetup {
    /// A link over loopback, to a peer with the same kind of memory.
    pub fn new(pools: Arc<[Region]>, device: Device, ring: RingShape) -> Self {
        let loopback = Ipv4Addr::LOCALHOST.into();
        Self {
            pools,
            device,
            peer_on_gpu: device.is_gpu(),
            allow_direct: true,
            named: true,
            encrypts: false,
            ring,
            local_ip: loopback,
            peer_ip: loopback,
            ports: 0..=0,
            entrance: None,
            shared_directory: None,
            is_narrow: false,
            allows_more_sockets: false,
            card_ring: None,
            card_turn: 0,
        }
    }

    /// The same, with the ring that suits a network card.
    #[doc(hidden)]
    #[must_use]
    pub fn for_a_card(&self) -> Self {
        Self { ring: self.card_ring.unwrap_or(self.ring), ..self.clone() }
    }

    /// Where to try the ring, best first.
    #[doc(hidden)]
    pub fn ring_devices(&self) -> Vec<Device> {
        if self.device.is_gpu() && self.peer_on_gpu {
            vec![self.device, Device::Host]
        } else {
            vec![Device::Host]
        }
    }

    /// The ring that suits sockets. A GPU's gather or scatter holds a slot for as long as the socket does, so a link with
    /// one has twice the slots. On an H200's host that makes 1 GiB 14 to 28% faster.
    #[doc(hidden)]
    pub fn ring_for_sockets(&self) -> RingShape {
        let has_gpu = self.device.is_gpu() || self.peer_on_gpu;
        let mut ring = self.ring;
        if self.is_narrow {
            return ring;
        }
        if self.allows_more_sockets {
            ring.streams = ring.streams.max(SOCKETS_FOR_A_LONG_LINK);
        }
        if has_gpu { ring.twice_as_deep() } else { ring }
    }

    /// The agreed ring in host memory, for a link that keeps at most `streams` separate orders: 1 for one socket.
    ///
    /// # Errors
    /// If it cannot be allocated.
    pub fn host_ring(&self, streams: u32) -> Result<Ring> {
        let RingShape { depth, slot_bytes, .. } = self.ring;
        Ring::on_host(RingShape::new(self.ring.streams.min(streams.max(1)), depth, slot_bytes), self.device)
    }
}

/// How a link works, which tells the pipeline how to drive it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// This end's ring, and how chunks cross. Only a mapped link can do without.
    pub staging: Option<(Ring, Carriage)>,
    /// Whether the sender can bypass it.
    pub direct: Direct,
    /// What the library under it really uses. The two ends may word it differently.
    pub lanes: String,
    /// Why it is slower than it should be.
    pub fallback: Option<String>,
    /// Whether the bytes cross it encrypted.
    pub is_encrypted: bool,
    /// Memory that both ends share, for a [`Mailbox`](disagg_memory::Mailbox) to carry the control messages.
    #[doc(hidden)]
    pub mailbox: Option<Region>,
    /// Whether it uses other network cards than the best, which are worth another try later.
    #[doc(hidden)]
    pub is_on_spare_card: bool,
    /// As [`LinkFacts::is_heavy`].
    #[doc(hidden)]
    pub is_heavy: bool,
}

/// How a chunk gets from the sender's ring to the receiver's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Carriage {
    /// The sender puts it there, and the receiver is told afterwards.
    OneSided,
    /// The receiver is told first, and posts a matching receive.
    TwoSided,
    /// Two-sided, but only ever through [`Payload::advance`], so that host pages can skip the ring at either end.
    InPlace {
        /// Pages skip it if their runs average at least this many bytes.
        from: u64,
    },
}

/// Whether the sender can write to the receiver's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Direct {
    /// No: every byte is staged.
    Never,
    /// Its copy engine writes to [`Outlet::mapping`].
    Mapped,
    /// By [`Outlet::write`].
    Writes {
        /// If a slice's runs average fewer bytes than this, its bands of such runs are staged instead.
        from: u64,
    },
}

impl Profile {
    /// A link that stages every byte.
    pub fn staged(ring: Ring, carriage: Carriage) -> Self {
        Self { staging: Some((ring, carriage)), direct: Direct::Never, ..Self::mapped() }
    }

    /// A link whose sender has mapped the receiver's pools.
    pub fn mapped() -> Self {
        Self {
            staging: None,
            direct: Direct::Mapped,
            lanes: String::new(),
            fallback: None,
            is_encrypted: false,
            mailbox: None,
            is_on_spare_card: false,
            is_heavy: false,
        }
    }

    /// Lets a staged link write runs of `from` bytes and more from page to page.
    #[must_use]
    pub fn with_writes(self, from: u64) -> Self {
        Self { direct: Direct::Writes { from }, ..self }
    }

    /// Names the lanes or the provider in use.
    #[must_use]
    pub fn over(self, lanes: impl Into<String>) -> Self {
        Self { lanes: lanes.into(), ..self }
    }

    /// Marks the link as a fallback, such as from GPU-direct to host staging.
    #[must_use]
    pub fn fallback(self, reason: impl std::fmt::Display) -> Self {
        Self { fallback: Some(error!(Unavailable, "{reason}").to_string()), ..self }
    }

    /// Adds a reason to those for which it is a fallback already.
    #[doc(hidden)]
    #[must_use]
    pub fn also_fallback(self, reason: impl std::fmt::Display) -> Self {
        match self.fallback.clone() {
            Some(earlier) => self.fallback(format_args!("{earlier}; {reason}")),
            None => self.fallback(reason),
        }
    }

    /// Marks it as a fallback to other network cards than the best.
    #[doc(hidden)]
    #[must_use]
    pub fn on_spare_card(self) -> Self {
        Self {
            is_on_spare_card: true,
            ..self.also_fallback("a spare network card is used, since the best has failed")
        }
    }

    /// What the sessions must know of it.
    #[doc(hidden)]
    pub fn facts(&self, transport: &str, setup: &LinkSetup) -> LinkFacts {
        let on_host = self.staging.as_ref().is_some_and(|(ring, _)| !ring.region().device().is_gpu());
        let staged = if on_host && (setup.device.is_gpu() || setup.peer_on_gpu) {
            Path::HostStaged
        } else {
            Path::Staged
        };
        let direct = match self.direct {
            Direct::Never => None,
            Direct::Mapped => Some(Path::Mapped),
            Direct::Writes { .. } => Some(Path::Direct),
        };
        let mut facts = LinkFacts::new(transport, direct, staged);
        facts.arms = direct == Some(Path::Mapped) && setup.device.is_gpu();
        facts.is_heavy = self.is_heavy;
        facts.is_encrypted = self.is_encrypted;
        facts.lanes = self.lanes.clone();
        facts.fallback = self.fallback.clone();
        facts
    }
}
