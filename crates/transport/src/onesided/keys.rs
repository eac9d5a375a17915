//! Lets a receiver take back the keys that one sender has, although all its links share one registration of the pools.
//!
//! Closing a queue pair stops its writes, but the card may give its number out again. Only a key that no longer exists
//! is sure to admit nothing. So a fence goes like this:
//!
//! 1. The fence marks the registration *outdated*.
//! 2. Each other link gets the keys of a new one, and lets go of the old once its sender has changed over. A link that
//!    cannot do so breaks, and lets go too.
//! 3. The last to let go deregisters the old one, which *revokes* its keys.

use std::sync::Arc;

use disagg_core::{Latch, Result};
use parking_lot::Mutex;

use crate::{blocking, drop_aside};

/// A registration `T` of a rank's pools, which is made again whenever its keys have had to be revoked.
pub struct SharedKeys<T> {
    register: Box<dyn Fn(Witness) -> Result<T> + Send + Sync>,
    /// Held while the pools are registered, which can take seconds.
    registering: Mutex<()>,
    current: Mutex<Option<Lease<T>>>,
}

/// Each part of a registration keeps a clone of this until its key is gone, and leaks it if that cannot be done.
#[derive(Clone)]
pub struct Witness {
    _shared: Arc<SetOnDrop>,
}

struct SetOnDrop(Latch);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.set();
    }
}

/// Keeps one registration's keys valid.
pub struct Lease<T> {
    /// Dropping the last one deregisters, which may block.
    pub registration: Arc<T>,
    fate: Fate,
}

#[derive(Clone, Default)]
struct Fate {
    outdated: Latch,
    revoked: Latch,
}

impl<T> Clone for Lease<T> {
    fn clone(&self) -> Self {
        Self { registration: self.registration.clone(), fate: self.fate.clone() }
    }
}

impl<T> Lease<T> {
    /// Resolves once a fence waits for this lease to be dropped.
    pub fn outdated(&self) -> impl Future<Output = ()> + use<T> {
        let outdated = self.fate.outdated.clone();
        async move { outdated.wait().await }
    }
}

impl<T: Send + Sync + 'static> SharedKeys<T> {
    /// It registers nothing yet.
    pub fn new(register: impl Fn(Witness) -> Result<T> + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            register: Box::new(register),
            registering: Mutex::default(),
            current: Mutex::default(),
        })
    }

    /// The current registration. If there is none, this blocks while it makes one.
    ///
    /// # Errors
    /// If the pools cannot be registered.
    pub fn lease_blocking(&self) -> Result<Lease<T>> {
        let _registering = self.registering.lock();
        if let Some(lease) = self.current.lock().clone() {
            return Ok(lease);
        }
        let fate = Fate::default();
        let witness = Witness { _shared: Arc::new(SetOnDrop(fate.revoked.clone())) };
        let lease = Lease { registration: Arc::new((self.register)(witness)?), fate };
        *self.current.lock() = Some(lease.clone());
        Ok(lease)
    }

    /// As [`lease_blocking`](Self::lease_blocking). A registration that has begun is kept even if this is dropped.
    ///
    /// # Errors
    /// If the pools cannot be registered.
    pub async fn lease(self: &Arc<Self>) -> Result<Lease<T>> {
        let current = self.current.lock().clone();
        if let Some(lease) = current {
            return Ok(lease);
        }
        let keys = self.clone();
        blocking(move || keys.lease_blocking()).await
    }

    fn outdate(&self, fate: &Fate) {
        let mut current = self.current.lock();
        fate.outdated.set();
        if let Some(lease) = current.take_if(|lease| lease.fate.outdated.is_set()) {
            drop_aside(lease);
        }
    }
}

/// A receiving link's account of the keys that its sender has been given.
pub struct IssuedKeys<T: Send + Sync + 'static> {
    shared: Arc<SharedKeys<T>>,
    state: Mutex<Issued<T>>,
}

struct Issued<T> {
    /// Those that the sender may be using, the newest last.
    leases: Vec<Lease<T>>,
    /// Of all that it was ever given, those that may not be revoked yet.
    fates: Vec<Fate>,
    is_released: bool,
}

impl<T: Send + Sync + 'static> IssuedKeys<T> {
    /// The sender is about to be given the keys of `first`, which is a lease of `shared`.
    pub fn new(shared: Arc<SharedKeys<T>>, first: Lease<T>) -> Arc<Self> {
        let state = Issued { fates: vec![first.fate.clone()], leases: vec![first], is_released: false };
        Arc::new(Self { shared, state: Mutex::new(state) })
    }

    /// Waits until another link's fence has outdated the sender's keys, and gives the registration that it must be sent
    /// next. Call [`confirm`](Self::confirm) once it has changed over, and only then this again.
    ///
    /// # Errors
    /// If the pools cannot be registered a second time. The link must then [release](Self::release) its keys.
    pub async fn renewed(&self) -> Result<Arc<T>> {
        let outdated = self.state.lock().leases.last().map(Lease::outdated);
        match outdated {
            Some(outdated) => outdated.await,
            None => std::future::pending().await,
        }
        if !self.state.lock().is_released {
            let lease = self.shared.lease().await?;
            let mut state = self.state.lock();
            if !state.is_released {
                state.fates.retain(|fate| !fate.revoked.is_set());
                state.fates.push(lease.fate.clone());
                state.leases.push(lease.clone());
                return Ok(lease.registration);
            }
        }
        std::future::pending().await
    }

    /// The sender uses only its newest keys now.
    pub fn confirm(&self) {
        let leases = &mut self.state.lock().leases;
        let older = leases.len().saturating_sub(1);
        drop_aside(Vec::from_iter(leases.drain(..older)));
    }

    /// The link has ended, and must hold up no other link's fence.
    pub fn release(&self) {
        let mut state = self.state.lock();
        state.is_released = true;
        if !state.leases.is_empty() {
            drop_aside(std::mem::take(&mut state.leases));
        }
    }

    /// Resolves once no key that the sender was ever given is valid.
    pub async fn revoke(&self) {
        self.release();
        let fates = self.state.lock().fates.clone();
        for fate in &fates {
            self.shared.outdate(fate);
        }
        for fate in &fates {
            fate.revoked.wait().await;
        }
    }
}

impl<T: Send + Sync + 'static> Drop for IssuedKeys<T> {
    fn drop(&mut self) {
        self.release();
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::time::Duration;

    use disagg_core::ensure;
    use tokio::time::timeout;

    use super::*;

    /// How long what must not happen is given to happen.
    const GRACE: Duration = Duration::from_millis(50);

    /// Each registration has the next number. Only so many can be made.
    fn numbered(most: u32) -> Arc<SharedKeys<(u32, Witness)>> {
        let made = AtomicU32::new(0);
        SharedKeys::new(move |witness| {
            let number = made.fetch_add(1, Ordering::Relaxed);
            ensure!(number < most, Exhausted, "no room");
            Ok((number, witness))
        })
    }

    fn issue(shared: &Arc<SharedKeys<(u32, Witness)>>) -> Arc<IssuedKeys<(u32, Witness)>> {
        IssuedKeys::new(shared.clone(), shared.lease_blocking().unwrap())
    }

    #[tokio::test]
    async fn a_fence_waits_until_the_other_links_have_changed_to_new_keys() {
        let shared = numbered(2);
        let [lost, live] = [(); 2].map(|()| issue(&shared));
        let mut fence = pin!(lost.revoke());
        assert!(timeout(GRACE, &mut fence).await.is_err());
        assert_eq!(live.renewed().await.unwrap().0, 1);
        assert!(timeout(GRACE, &mut fence).await.is_err());
        live.confirm();
        fence.await;
        assert_eq!(shared.lease().await.unwrap().registration.0, 1);
    }

    #[tokio::test]
    async fn a_link_that_is_lost_while_it_changes_over_has_both_its_keys_revoked() {
        let shared = numbered(3);
        let [first, second] = [(); 2].map(|()| issue(&shared));
        tokio::join!(first.revoke(), async {
            second.renewed().await.unwrap();
            second.revoke().await;
        });
        assert_eq!(shared.lease().await.unwrap().registration.0, 2);
    }

    #[tokio::test]
    async fn without_room_for_a_second_registration_the_other_links_give_way() {
        let shared = numbered(1);
        let [lost, live] = [(); 2].map(|()| issue(&shared));
        tokio::join!(lost.revoke(), async {
            assert!(live.renewed().await.is_err());
            live.release();
        });
    }

    #[tokio::test]
    async fn a_link_that_closes_with_no_fence_costs_no_registration() {
        let shared = numbered(1);
        drop(issue(&shared));
        assert_eq!(shared.lease().await.unwrap().registration.0, 0);
    }
}
