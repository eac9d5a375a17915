//! The two ends as the pipeline sees them: queues to or from a task, which owns the communicator.

use disagg_core::{Error, Result, ensure, error};
use disagg_transport::{Carriage, Inlet, Outlet, Payload, Profile, Relay, async_trait};
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use tokio::task::AbortHandle;

use super::Parts;
use super::peer::{Message, Peer};
use super::receiving::Receiving;
use super::sending::{Offer, Sending};

struct Link<Queue> {
    profile: Profile,
    queue: Queue,
    task: AbortHandle,
    failure: watch::Receiver<Option<Error>>,
}

/// The first communicator is made here, so that a pair on which NCCL fails can take another transport.
pub async fn outlet(parts: Parts, relay: Relay) -> Result<Box<dyn Outlet>> {
    let profile = profile(&parts);
    let (queue, offers) = mpsc::channel(parts.ring.shape().slots() as usize);
    let peer = Peer::greet(relay, parts.version).await?;
    let mut sending = Sending::new(parts, peer, offers);
    let first = sending.open().await?;
    Ok(Link::spawn(profile, queue, async move {
        let Err(error) = sending.run(first).await;
        (error, sending.peer)
    }))
}

pub async fn inlet(parts: Parts, relay: Relay) -> Result<Box<dyn Inlet>> {
    let slot = |_| {
        let (landed, queue) = mpsc::channel(1);
        (landed, Mutex::new(queue))
    };
    let profile = profile(&parts);
    let (slots, queues) = (0..parts.ring.shape().slots()).map(slot).unzip();
    let mut receiving = Receiving { peer: Peer::greet(relay, parts.version).await?, parts, slots };
    let first = receiving.open().await?;
    Ok(Link::<Vec<_>>::spawn(profile, queues, async move {
        let Err(error) = receiving.run(first).await;
        (error, receiving.peer)
    }))
}

fn profile(parts: &Parts) -> Profile {
    Profile::staged(parts.ring.clone(), Carriage::TwoSided).over(parts.lanes)
}

impl<Queue> Link<Queue> {
    fn spawn(
        profile: Profile,
        queue: Queue,
        run: impl Future<Output = (Error, Peer)> + Send + 'static,
    ) -> Box<Self> {
        let (failed, failure) = watch::channel(None);
        let task = tokio::spawn(async move {
            let (error, peer) = run.await;
            _ = peer.send(Message::Failed(error.clone()));
            failed.send_replace(Some(error));
        });
        Box::new(Self { profile, queue, task: task.abort_handle(), failure })
    }

    /// Waits for the task to end, and says why it did.
    async fn failure(&self) -> Error {
        if let Ok(reported) = self.failure.clone().wait_for(Option::is_some).await
            && let Some(error) = &*reported
        {
            return error.clone();
        }
        error!(PeerLost, "the nccl link is closed")
    }
}

impl<Queue> Drop for Link<Queue> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[async_trait]
impl Outlet for Link<mpsc::Sender<Offer>> {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn send(&self, slot: u32, payload: &Payload) -> Result<()> {
        let (waiter, sent) = oneshot::channel();
        _ = self.queue.send(Offer::new((slot, payload.slot().len()), waiter)).await;
        match sent.await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.failure().await),
        }
    }

    fn close(&self) {
        self.task.abort();
    }
}

#[async_trait]
impl Inlet for Link<Vec<Mutex<mpsc::Receiver<u64>>>> {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn receive(&self, slot: u32, payload: &Payload) -> Result<()> {
        let queue =
            self.queue.get(slot as usize).ok_or_else(|| error!(Protocol, "there is no slot {slot}"))?;
        let Some(len) = queue.lock().await.recv().await else { return Err(self.failure().await) };
        ensure!(len == payload.slot().len(), Protocol, "it sent another chunk than it announced");
        Ok(())
    }

    /// NCCL writes only to the ring, which lives until its stream has drained. So there is nothing to wait for.
    async fn fence(&self) {
        self.task.abort();
    }
}
