//! The receiver's end. It counts the writes that arrive, and reports when the sender asks.
//!
//! The fence always closes our endpoints. What else it takes depends on the provider:
//!
//! | Provider | Who writes | What else the fence does |
//! |---|---|---|
//! | `tcp` | Our own calls | Nothing |
//! | `efa`, `verbs` | Our card | It revokes the keys of the pools |
//! | Any other, on one host | Perhaps the sender itself | It waits until the sender has closed its endpoints, or exits |

use std::sync::Arc;
use std::time::Instant;

use disagg_core::{Error, Result, error};
use disagg_transport::native::{Next, WorkerShare};
use disagg_transport::onesided::IssuedKeys;
use disagg_transport::same_host::SenderWatch;
use disagg_transport::{Inlet, LinkSetup, Profile, Relay, async_trait};
use tokio::sync::Semaphore;

use crate::Efa;
use crate::fabric::{Access, Completion, Endpoint};
use crate::handshake::{self, Agreement};
use crate::link::{IDLE, Link, RailMessage, Rails, Role, SPIN};
use crate::provider::Rail;
use crate::registry::{Segments, keys_of};
use crate::window::Window;

type Keys = Arc<IssuedKeys<Vec<Segments>>>;

pub struct EfaInlet {
    profile: Profile,
    link: Link,
    /// The keys that it shares with other links. Any others go with the endpoints.
    keys: Option<Keys>,
    watch: Option<SenderWatch>,
    _workers: WorkerShare,
}

impl EfaInlet {
    pub async fn new(efa: &Efa, setup: &LinkSetup, mut relay: Relay) -> Result<Self> {
        let Agreement { profile, rails, shared, neighbour, workers } =
            handshake::agree(efa, setup, &mut relay, Access::Target).await?;
        let keys = shared.map(|shared| IssuedKeys::new(shared.cards.keys.clone(), shared.lease));
        let nics = Vec::from_iter(rails.iter().map(|(rail, _)| rail.nic_index));
        let keys_taken = Arc::new(Semaphore::new(0));
        let role = |(rail, _)| Receiving {
            rail,
            arrived: Window::new(),
            awake_since: Some(Instant::now()),
            keys_taken: keys_taken.clone(),
        };
        let link = Link::start(rails.into_iter().map(role).collect(), relay, None)?;
        link.proven().await?;
        if let Some(keys) = &keys {
            let renewal = Renewal { keys: keys.clone(), nics, keys_taken };
            link.run_beside(|rails| renewal.keep_keys_current(rails));
        }
        Ok(Self { profile, link, keys, watch: neighbour.watch, _workers: workers })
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
        if let Some(keys) = &self.keys {
            keys.revoke().await;
        }
        if let Some(watch) = &self.watch {
            watch.gone().await;
        }
    }
}

/// Gives the sender new keys whenever another link's fence needs the old ones gone.
struct Renewal {
    keys: Keys,
    /// Which NIC each rail is on.
    nics: Vec<usize>,
    /// It gets a permit from each rail whose sender has changed over.
    keys_taken: Arc<Semaphore>,
}

impl Renewal {
    async fn keep_keys_current(self, rails: Rails) -> Error {
        loop {
            if let Err(error) = self.renew(&rails).await {
                return error.context("giving the sender new keys");
            }
        }
    }

    async fn renew(&self, rails: &Rails) -> Result<()> {
        let registration = self.keys.renewed().await?;
        for (rail, &nic) in self.nics.iter().enumerate() {
            rails.say(rail, RailMessage::Keys(keys_of(&registration[nic])?));
        }
        drop(registration);
        if let Ok(permits) = self.keys_taken.acquire_many(self.nics.len() as u32).await {
            permits.forget();
        }
        self.keys.confirm();
        Ok(())
    }
}

/// A link that has ended must hold up no other link's fence.
impl Drop for Renewal {
    fn drop(&mut self) {
        self.keys.release();
    }
}

struct Receiving {
    rail: Rail,
    arrived: Window,
    /// The time of the last sign of work. It is `None` while we doze, until the sender wakes us.
    awake_since: Option<Instant>,
    keys_taken: Arc<Semaphore>,
}

impl Role for Receiving {
    fn endpoint(&mut self) -> &mut Endpoint {
        &mut self.rail.endpoint
    }

    fn hear(&mut self, message: RailMessage) -> Result<()> {
        match message {
            RailMessage::Wake => self.awake_since = Some(Instant::now()),
            RailMessage::KeysTaken => self.keys_taken.add_permits(1),
            _ => return Err(error!(Protocol, "the sender says what only a receiver may")),
        }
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
