//! Gives the sans-I/O [`Node`] its sockets, its clock and its copies.
//!
//! Whichever thread has an input locks the node, and afterwards carries out what the node asked for, so a request
//! crosses as few threads as it can. The engine's threads bring its calls. The [`Poller`] brings messages, signals and
//! the ends of a GPU's copies. Tokio brings handshakes, the time, and a staged link's chunks.
//!
//! A connection is dialled or accepted ([`peer`], [`listener`]), goes through its [`handshake`] and the [`negotiation`] of
//! a [`link`], and is then read by a [`reader`] and written through an [`outbox`]. Each input is one [`step`].
//! A link that breaks is noted among the [`failures`], and one that is a fallback seeks an [`upgrade`].

mod attempt;
mod backoff;
mod checksums;
mod connection;
mod control;
mod egress;
mod failures;
mod handshake;
mod holding;
mod link;
mod listener;
mod meters;
mod negotiation;
mod outbox;
mod peer;
mod reader;
mod rings;
mod secrets;
mod shutdown;
mod signals;
mod status;
mod step;
mod timers;
mod upgrade;
mod watchdog;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use disagg_core::cache::Occupancy;
use disagg_core::wire::Greeting;
use disagg_core::{Latch, Node, Result, error};
use disagg_memory::Poller;
use disagg_memory::process::OwningProcess;
use disagg_transport::Transport;
use disagg_transport::entrance::{self, Entrance};
use disagg_transport::pipeline::Resources;
use event_listener::{Event, Listener};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};

use crate::Settings;
use backoff::Backoff;
use egress::Egress;
use failures::Failures;
use meters::Meters;
pub(crate) use meters::Trace;
use rings::Rings;
use secrets::LiveSecrets;
use signals::Signals;
pub(crate) use status::SharedStatus;
use step::State;

/// Long enough to flush a connection that works.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Driver {
    pub greeting: Greeting,
    pub settings: Settings,
    /// Fires when any session has an outcome or releases its pages, and on every step once the rank is draining.
    pub news: Event,
    pub poller: Poller,
    /// How long the poller spins after news of an open request.
    spin: Duration,
    pub meters: Meters,
    pub egress: Arc<Egress>,
    /// In a forked child, any of our locks may be held for good.
    pub process: OwningProcess,
    occupancy: Arc<Occupancy>,
    secrets: LiveSecrets,
    backoff: Backoff,
    failures: Failures,
    rings: Rings,
    entrance: Arc<Entrance>,
    /// Tells the task that keeps the gauges that they are out of date.
    pub recount: Notify,
    /// Bounds the threads that compute checksums.
    checksum_threads: Semaphore,
    /// They go with the threads, since whoever holds the driver last may drop it while the process exits.
    transports: Weak<[Arc<dyn Transport>]>,
    resources: Resources,
    /// Serves the control connections. It is apart from the chunks' runtime so that they never delay it.
    control: Handle,
    state: Mutex<State>,
    epoch: Instant,
    timer: Notify,
    signals: Arc<Signals>,
    stopping: Latch,
    /// The listener and the connections that are still open.
    sockets: AtomicUsize,
}

impl Driver {
    #[allow(clippy::too_many_arguments)]
    pub fn start(
        greeting: Greeting,
        occupancy: Arc<Occupancy>,
        settings: Settings,
        transports: Weak<[Arc<dyn Transport>]>,
        resources: Resources,
        control: Handle,
        poller: Poller,
        listener: std::net::TcpListener,
    ) -> Result<Arc<Self>> {
        let _runtime = control.enter();
        let listener = entrance::Listener::new(listener)?;
        let node = Node::new(greeting.clone(), settings.limits());
        let meters = Meters::new(&greeting.member()?.endpoint);
        let secrets = LiveSecrets::new(&settings)?;
        let driver = Arc::new_cyclic(|driver| Self {
            egress: Egress::new(meters.wire_bytes()),
            meters,
            greeting,
            poller,
            spin: settings.spin_on(resources.engine.device()),
            secrets,
            backoff: Backoff::default(),
            failures: Failures::default(),
            rings: Rings::new(settings.ring()),
            entrance: listener.entrance().clone(),
            recount: Notify::new(),
            checksum_threads: Semaphore::new(settings.ring().streams as usize),
            settings,
            news: Event::new(),
            occupancy,
            process: OwningProcess::current(),
            transports,
            resources,
            control: control.clone(),
            state: Mutex::new(State::new(node)),
            epoch: Instant::now(),
            timer: Notify::new(),
            signals: Arc::new(Signals::new(driver.clone())),
            stopping: Latch::default(),
            sockets: AtomicUsize::new(0),
        });
        driver.poller.add(driver.signals.clone());
        tokio::spawn(listener::accept(driver.clone(), listener, driver.open_socket()));
        tokio::spawn(driver.clone().keep_time());
        tokio::spawn(driver.clone().keep_gauges());
        Ok(driver)
    }

    /// Blocks until `done`, which is asked again after all [`news`](Self::news), or for at most `timeout`.
    pub fn wait_until(&self, timeout: Duration, mut done: impl FnMut() -> bool) {
        if self.process.is_inherited() {
            return;
        }
        let deadline = Instant::now() + timeout;
        self.poller.help_until(|| done() || Instant::now() >= deadline);
        loop {
            let news = self.news.listen();
            if done() || news.wait_deadline(deadline).is_none() {
                return;
            }
        }
    }

    /// Asks the rank at `endpoint` who it is.
    pub async fn greeting_at(self: &Arc<Self>, endpoint: &str) -> Result<Greeting> {
        let driver = self.clone();
        let endpoint = endpoint.to_owned();
        let asking = self.control.spawn(async move { handshake::discover(&driver, &endpoint).await });
        asking.await.map_err(|_| error!(Shutdown, "the transceiver has shut down"))?
    }

    pub fn transports(&self) -> Arc<[Arc<dyn Transport>]> {
        self.transports.upgrade().unwrap_or_default()
    }

    pub fn device(&self) -> disagg_memory::Device {
        self.resources.engine.device()
    }

    fn open_socket(self: &Arc<Self>) -> OpenSocket {
        self.sockets.fetch_add(1, Ordering::Relaxed);
        OpenSocket(self.clone())
    }
}

/// Keeps shutdown waiting while a socket is open.
struct OpenSocket(Arc<Driver>);

impl Drop for OpenSocket {
    fn drop(&mut self) {
        self.0.sockets.fetch_sub(1, Ordering::Release);
        self.0.news.notify(usize::MAX);
    }
}
