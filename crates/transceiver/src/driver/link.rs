//! Our end of a link, before and after it has its pipeline.

use std::sync::Arc;

use disagg_core::Error;
use disagg_transport::pipeline::{Control, Position, Receiver, Sender};
use disagg_transport::{Inlet, Outlet, Profile};

use super::Driver;

/// Our end of a new link.
pub(super) enum LinkEnd {
    Out(Box<dyn Outlet>),
    In(Box<dyn Inlet>),
}

impl LinkEnd {
    pub fn profile(&self) -> &Profile {
        match self {
            Self::Out(outlet) => outlet.profile(),
            Self::In(inlet) => inlet.profile(),
        }
    }
}

/// An end with its pipeline. Ranks that share no data have none.
pub(super) enum Link {
    None,
    Out(Sender),
    In(Receiver),
}

impl Link {
    pub fn new(end: Option<LinkEnd>, driver: &Driver, control: Arc<dyn Control>) -> Self {
        let resources = driver.resources.clone();
        match end {
            None => Self::None,
            Some(LinkEnd::Out(outlet)) => {
                Self::Out(Sender::new(driver.egress.meter(outlet), resources, control))
            }
            Some(LinkEnd::In(inlet)) => Self::In(Receiver::new(inlet, resources, control)),
        }
    }

    /// Stops a receiver's readers.
    pub fn close(&self) {
        if let Self::In(receiver) = self {
            receiver.close();
        }
    }

    /// The future resolves once the sender cannot reach our pages.
    pub fn fence(&self) -> Option<impl Future<Output = ()> + use<>> {
        if let Self::In(receiver) = self { Some(receiver.fence()) } else { None }
    }

    pub fn position(&self) -> Option<Position> {
        match self {
            Self::None => None,
            Self::Out(sender) => sender.position(),
            Self::In(receiver) => receiver.position(),
        }
    }

    pub fn probe(&self) {
        if let Self::Out(sender) = self {
            sender.probe();
        }
    }

    /// Resolves once the transport knows that the link is broken.
    pub async fn broken(&self) -> Error {
        match self {
            Self::None => std::future::pending().await,
            Self::Out(sender) => sender.broken().await,
            Self::In(receiver) => receiver.broken().await,
        }
    }

    pub fn sender(&self) -> Option<&Sender> {
        if let Self::Out(sender) = self { Some(sender) } else { None }
    }
}
