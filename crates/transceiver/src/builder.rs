//! Starts a transceiver: its threads, its listener, and the roster of its instance.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::{Arc, Weak};

use disagg_core::model::DType;
use disagg_core::model::Model;
use disagg_core::planner::Routing;
use disagg_core::topology::{InstanceId, Member, RankId, Roster};
use disagg_core::wire::Greeting;
use disagg_core::{Result, ensure, error};
use disagg_memory::process::{self, Activity, Threads, no_thread};
use disagg_memory::{CopyEngine, EngineOptions, Poller};
use disagg_transport::pipeline::{Cap, Compression, Judge, Resources};
use disagg_transport::{Transport, random_id};
use serde::{Deserialize, Serialize};

use crate::driver::Driver;
use crate::group::{self, Alone};
use crate::settings::address::{self, Host, Hosts};
use crate::threads::start_runtime;
use crate::{KvCache, RankGroup, Settings, Transceiver};

/// Builds a [`Transceiver`].
#[must_use]
pub struct TransceiverBuilder {
    cache: KvCache,
    group: Box<dyn RankGroup>,
    settings: Settings,
    transports: Vec<Arc<dyn Transport>>,
}

/// What a rank needs before it can be listed.
struct Parts {
    settings: Settings,
    transports: Weak<[Arc<dyn Transport>]>,
    resources: Resources,
    threads: Threads,
    control: tokio::runtime::Handle,
    poller: Poller,
    listener: TcpListener,
    introduction: Introduction,
}

#[derive(Clone, Serialize, Deserialize)]
struct Introduction {
    member: Member,
    host: Option<Host>,
    model: Model,
    /// Rank 0's becomes the instance's.
    incarnation: InstanceId,
}

impl TransceiverBuilder {
    pub(crate) fn new(cache: KvCache) -> Self {
        Self { cache, group: Box::new(Alone), settings: Settings::default(), transports: Vec::new() }
    }

    /// The ranks of this instance. Without a group, this rank must hold the whole model.
    pub fn group(self, group: impl RankGroup) -> Self {
        Self { group: Box::new(group), ..self }
    }

    /// Replaces the default settings.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Adds a transport, ahead of those that are there. It replaces one of the same name.
    pub fn transport(mut self, transport: Arc<dyn Transport>) -> Self {
        self.transports.push(transport);
        self
    }

    /// [`start_blocking`](Self::start_blocking), on a thread of its own. If the future is dropped, that goes on,
    /// so that the other ranks start; this one then shuts down.
    ///
    /// # Errors
    /// As for [`start_blocking`](Self::start_blocking).
    pub async fn start(self) -> Result<Transceiver> {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        std::thread::Builder::new()
            .spawn(move || _ = sender.send(self.start_blocking()))
            .map_err(no_thread)?;
        receiver.await.map_err(|_| error!(Device, "the rank group panicked"))?
    }

    /// Starts the transceiver. Every rank of the group must call it.
    ///
    /// # Errors
    /// If a setting is wrong, the device or the port cannot be had, or the ranks do not make up one whole
    /// model. Also in a child that was forked while a transceiver ran. One rank's error is every rank's.
    pub fn start_blocking(mut self) -> Result<Transceiver> {
        let parts = self.prepare();
        let timeout =
            parts.as_ref().map_or(Settings::default().group_timeout, |parts| parts.settings.group_timeout);
        let ours = parts.as_ref().map(|parts| parts.introduction.clone()).map_err(Clone::clone);
        let all = group::gather(&mut *self.group, ours, timeout);
        let Parts { settings, transports, resources, threads, control, poller, listener, introduction } =
            parts?;
        let all = all?;
        let first_rank = all[0].as_ref().ok().and_then(|first| first.host.clone());
        let hosts = Hosts { own: introduction.host, first_rank };
        let roster = Arc::new(roster(all)?);
        let greeting = Greeting {
            roster,
            rank: RankId(self.group.rank()),
            cache: self.cache.description.clone(),
            checksums: settings.checksums,
        };
        let group = group::narrow(self.group, &greeting.roster, &listener, &settings)?;
        let driver = Driver::start(
            greeting,
            self.cache.occupancy.clone(),
            settings,
            transports,
            resources,
            control,
            poller,
            listener,
        )?;
        let stopped = driver.clone();
        threads.on_stop(move |_| stopped.forget_signals());
        Ok(Transceiver::new(driver, group, hosts, threads))
    }

    fn prepare(&self) -> Result<Parts> {
        let _activity = Activity::begin()?;
        process::precede_exit_handlers();
        let settings = self.settings.clone().with_environment()?;
        settings.check()?;
        let transports = crate::transport::choose(&self.transports, &settings, self.cache.device())?;
        let listener = disagg_transport::listen(settings.bind, settings.ports.clone())?;
        let port = listener.local_addr().map_err(|cause| error!(Device, "cannot listen: {cause}"))?.port();
        let endpoint = address::endpoint(settings.bind, settings.advertise.as_deref(), port);
        let mut options = EngineOptions::default();
        options.threads = settings.copy_threads;
        options.max_sms = settings.max_sms;
        let threads = Threads::new()?;
        let owned = Arc::<[_]>::from(transports);
        let transports = Arc::downgrade(&owned);
        threads.on_stop(|_| drop(owned));
        let poller = threads.adopt(Poller::start)?;
        let closed = poller.clone();
        threads.on_stop(move |_| closed.close());
        let engine =
            Arc::new(threads.adopt(|| CopyEngine::polled_by(&poller, self.cache.device(), options))?);
        let closed = engine.clone();
        threads.on_stop(move |_| closed.close());
        let runtime = start_runtime(&threads, &poller, "disagg-chunks", settings.ring().streams)?;
        let control = start_runtime(&threads, &poller, "disagg-control", 1)?;
        let introduction = Introduction {
            member: self.cache.description().member(endpoint),
            host: Host::here(),
            model: self.cache.description().model().clone(),
            incarnation: InstanceId(random_id()?),
        };
        let has_bf16 = introduction.model.buffers().iter().any(|buffer| buffer.dtype == DType::Bf16);
        let compression = if has_bf16 { settings.compression } else { Compression::Off };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let judge = Judge::new(compression, cores.min(settings.ring().streams as usize));
        let cap = Arc::new(Cap::new(settings.max_mbit_per_s));
        let resources = Resources { pools: self.cache.regions.clone(), engine, runtime, judge, cap };
        let setup = settings.link_setup(&resources);
        for transport in transports.upgrade().unwrap_or_default().iter() {
            if let Err(error) = threads.adopt(|| transport.prepare(&setup)) {
                tracing::warn!("the transport {:?} is not ready for links: {error}", transport.name());
            }
        }
        // The libraries have started by now, and may have added exit handlers.
        process::precede_exit_handlers();
        Ok(Parts { settings, transports, resources, threads, control, poller, listener, introduction })
    }
}

fn roster(introductions: Vec<Result<Introduction>>) -> Result<Roster> {
    let started = introductions
        .into_iter()
        .enumerate()
        .map(|(rank, ours)| ours.map_err(|error| error.context(format_args!("rank {rank}"))));
    let ranks = started.collect::<Result<Vec<_>>>()?;
    let Introduction { model, incarnation, .. } = &ranks[0];
    // Two ranks can each match one without an identity and still differ, so each meets all earlier identities.
    let mut identities = BTreeMap::new();
    for (rank, other) in ranks.iter().enumerate() {
        for &earlier in identities.values() {
            let Introduction { model, .. } = &ranks[earlier];
            model.check_same(&other.model, [&format!("rank {earlier}"), &format!("rank {rank}")])?;
        }
        identities.entry(other.model.identity()).or_insert(rank);
        ensure!(
            model.layers() == other.model.layers() && model.buffers() == other.model.buffers(),
            Mismatch,
            "rank 0 and rank {rank} list the model's buffers differently"
        );
    }
    address::check_instance(&Vec::from_iter(ranks.iter().map(|rank| (&rank.member, rank.host.as_ref()))))?;
    let roster = Roster::new(*incarnation, ranks.iter().map(|rank| rank.member.clone()).collect())?;
    for group in roster.dp_ranks().into_iter().map(|dp_rank| roster.group(dp_rank)) {
        Routing::new(model, &group, &group[..1])
            .map_err(|cause| error!(Invalid, "{cause}; is a rank missing from the group?"))?;
    }
    Ok(roster)
}

impl std::fmt::Debug for TransceiverBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TransceiverBuilder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
