//! The receiver's end. It counts the writes that arrive, and reports when the sender asks.

use std::time::Instant;

use disagg_core::{Error, Result, error};
use disagg_transport::native::Next;
use disagg_transport::same_host::SenderWatch;
use disagg_transport::{Inlet, LinkSetup, Profile, Relay, async_trait};

use crate::Efa;
use crate::fabric::{Access, Completion, Endpoint};
use crate::handshake::{self, Agreement};
use crate::link::{IDLE, Link, RailMessage, Role, SPIN};
use crate::provider::Rail;
use crate::window::Window;

pub struct EfaInlet {
    profile: Profile,
    link: Link,
    fence: Fence,
}

/// What makes the pools safe, beside closing our endpoints.
enum Fence {
    /// Nothing more is needed.
    Closing,
    /// The sender is on this host, and has closed its endpoints too, or has exited.
    SameHost(SenderWatch),
    /// Nothing can, so the pages stay in quarantine.
    None,
}

impl EfaInlet {
    pub async fn new(efa: &Efa, setup: &LinkSetup, mut relay: Relay) -> Result<Self> {
        let Agreement { profile, rails, closing_fences } =
            handshake::agree(efa, setup, &mut relay, Access::Target).await?;
        let fence = if closing_fences {
            Fence::Closing
        } else {
            match SenderWatch::accept(&mut relay, |_| Ok(())).await? {
                Some(watch) => Fence::SameHost(watch),
                None => Fence::None,
            }
        };
        let role = |(rail, _)| Receiving { rail, arrived: Window::new(), awake_since: Some(Instant::now()) };
        let link = Link::start(rails.into_iter().map(role).collect(), relay, None)?;
        link.proven().await?;
        Ok(Self { profile, link, fence })
    }
}

#[async_trait]
impl Inlet for EfaInlet {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn broken(&self) -> Error {
        self.link.ending().await
    }

    async fn fence(&self) {
        self.link.end();
        self.link.closed().await;
        match &self.fence {
            Fence::Closing => {}
            Fence::SameHost(watch) => watch.gone().await,
            Fence::None => std::future::pending().await,
        }
    }
}

struct Receiving {
    rail: Rail,
    arrived: Window,
    /// The time of the last sign of work. It is `None` while we doze, until the sender wakes us.
    awake_since: Option<Instant>,
}

impl Role for Receiving {
    fn endpoint(&mut self) -> &mut Endpoint {
        &mut self.rail.endpoint
    }

    fn hear(&mut self, message: RailMessage) -> Result<()> {
        let RailMessage::Wake = message else { return Err(error!(Protocol, "the sender says {message:?}")) };
        self.awake_since = Some(Instant::now());
        Ok(())
    }

    fn step(&mut self, say: &mut dyn FnMut(RailMessage)) -> Result<Next> {
        let endpoint = &mut self.rail.endpoint;
        let mut asked = false;
        let worked = endpoint.poll(|completion| match completion {
            Completion::Arrived(tag) => {
                asked |= self.arrived.note(tag)?;
                Ok(())
            }
            Completion::Sent(_) => Err(error!(Device, "libfabric reports a write that we did not make")),
        })?;
        if asked {
            say(RailMessage::Arrived(self.arrived.ended()));
        }
        if worked {
            if let Some(since) = &mut self.awake_since {
                *since = Instant::now();
            }
            return Ok(Next::Again);
        }
        if endpoint.events().is_some() {
            return Ok(if endpoint.may_sleep() { IDLE } else { Next::Again });
        }
        // Without a wait object nothing announces a write, so the sender must wake us over the relay.
        if self.awake_since.is_some_and(|since| since.elapsed() > SPIN) {
            self.awake_since = None;
            say(RailMessage::Dozing);
        }
        Ok(if self.awake_since.is_some() { Next::Spin } else { IDLE })
    }
}
