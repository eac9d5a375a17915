//! A transport with its fence taken out, which shows that the tests of the fence can fail.

use std::sync::Arc;

use disagg_transceiver::Result;
use disagg_transceiver::transport::{Inlet, LinkSetup, Outlet, Profile, Relay, Transport, async_trait};

pub struct Unfenced(pub Arc<dyn Transport>);

/// The real inlet is leaked, and so stays open.
struct UnfencedInlet(Profile);

#[async_trait]
impl Transport for Unfenced {
    fn name(&self) -> &str {
        self.0.name()
    }

    async fn outlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Outlet>> {
        self.0.outlet(setup, relay).await
    }

    async fn inlet(&self, setup: &LinkSetup, mut outer: Relay) -> Result<Box<dyn Inlet>> {
        // An inlet may close when its relay does, so it gets one that never will.
        let (relay, mut inner) = Relay::pair();
        let mut making = self.0.inlet(setup, relay);
        let inlet = loop {
            tokio::select! {
                biased;
                Some(bytes) = inner.receive_bytes() => outer.send_bytes(bytes)?,
                inlet = &mut making => break inlet?,
                Some(bytes) = outer.receive_bytes() => inner.send_bytes(bytes)?,
            }
        };
        while let Some(bytes) = inner.try_receive_bytes() {
            outer.send_bytes(bytes)?;
        }
        tokio::spawn(async move {
            loop {
                let _ = tokio::select! {
                    Some(bytes) = inner.receive_bytes() => outer.send_bytes(bytes),
                    Some(bytes) = outer.receive_bytes() => inner.send_bytes(bytes),
                };
            }
        });
        Ok(Box::new(UnfencedInlet(Box::leak(inlet).profile().clone())))
    }
}

#[async_trait]
impl Inlet for UnfencedInlet {
    fn profile(&self) -> &Profile {
        &self.0
    }

    async fn fence(&self) {}
}
