//! The mistakes of a transport's author, made on top of `tcp`, end in errors and not in wrong bytes.

use std::sync::Arc;

use disagg_core::Result;
use disagg_testkit::conformance::{self, Allocator};
use disagg_transport::{Inlet, LinkSetup, Outlet, Payload, Profile, Relay, Transport, async_trait};
use disagg_transport_tcp::Tcp;

struct Careless(fn(Box<dyn Inlet>) -> Box<dyn Inlet>);

#[async_trait]
impl Transport for Careless {
    fn name(&self) -> &str {
        "careless"
    }

    async fn outlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Outlet>> {
        Tcp::default().outlet(setup, relay).await
    }

    async fn inlet(&self, setup: &LinkSetup, relay: Relay) -> Result<Box<dyn Inlet>> {
        Tcp::default().inlet(setup, relay).await.map(self.0)
    }
}

macro_rules! run_with_inlet {
    ($(|$inlet:ident, $slot:ident, $payload:ident| $receive:expr)?) => {
        struct Wrong(Box<dyn Inlet>);

        #[async_trait]
        impl Inlet for Wrong {
            fn profile(&self) -> &Profile {
                self.0.profile()
            }

            $(async fn receive(&self, $slot: u32, $payload: &Payload) -> Result<()> {
                let $inlet = &self.0;
                $receive
            })?

            async fn fence(&self) {}
        }

        conformance::run(Arc::new(Careless(|inlet| Box::new(Wrong(inlet)))), Allocator::Heap);
    };
}

#[test]
#[should_panic(expected = "must implement Inlet::receive")]
fn a_missing_receive_is_named() {
    run_with_inlet!();
}

#[test]
#[should_panic(expected = "through Payload::advance")]
fn using_the_slot_of_a_chunk_that_goes_in_place_is_named() {
    run_with_inlet!(|inlet, slot, payload| inlet
        .receive(slot, &Payload::in_slot(payload.slot().clone()))
        .await);
}

#[test]
#[should_panic(expected = "a receive succeeded")]
fn swallowing_an_error_fails_the_suite() {
    run_with_inlet!(|inlet, slot, payload| inlet.receive(slot, payload).await.or(Ok(())));
}
