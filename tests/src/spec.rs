//! What an instance is built from, in a form that can be handed to another process.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use disagg_memory::testing::Allocator;
use disagg_transceiver::{
    Device, KvCache, KvCacheManager, Layout, Model, Region, Result, Settings, Topology,
};
use serde::{Deserialize, Serialize};

/// Ends just before a 2 MiB boundary, so that a pool straddles VMM chunks, and is aligned to no page.
const OFFSET_IN_ALLOCATION: u64 = (2 << 20) - (64 << 10) + 256;

/// Where the pools come from. All but the first two are the engine's own, and go with plain block ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Memory {
    /// The manager-v2 cache on the host.
    Host,
    /// The manager-v2 cache on the first GPU.
    Gpu,
    /// [`Allocator::Heap`].
    Heap,
    /// [`Allocator::Memfd`].
    Memfd,
    /// [`Allocator::CudaMalloc`], once for each pool.
    CudaMalloc,
    /// [`Allocator::CudaMalloc`], once for all pools.
    OneCudaMalloc,
    /// [`Allocator::VmmChunks`].
    VmmChunks,
    /// [`Allocator::VmmPrivate`].
    VmmPrivate,
}

impl Memory {
    pub(crate) fn allocator(self) -> Option<Allocator> {
        match self {
            Self::Host | Self::Gpu => None,
            Self::Heap => Some(Allocator::Heap),
            Self::Memfd => Some(Allocator::Memfd),
            Self::CudaMalloc | Self::OneCudaMalloc => Some(Allocator::CudaMalloc),
            Self::VmmChunks => Some(Allocator::VmmChunks),
            Self::VmmPrivate => Some(Allocator::VmmPrivate),
        }
    }
}

/// One instance: its model, topology, caches and settings.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct Spec {
    pub(crate) model: Model,
    topology: String,
    pub(crate) ranks: u32,
    layout: String,
    block_tokens: u32,
    capacity_tokens: u32,
    pub(crate) memory: Memory,
    gpu: u32,
    pub(crate) descriptor_limit: Option<u64>,
    /// Keys of a settings file, with their values.
    settings: BTreeMap<String, String>,
    file: Option<PathBuf>,
    pub(crate) variables: BTreeMap<String, String>,
    /// The start of a command line that runs a rank's process somewhere else.
    pub(crate) launcher: Vec<String>,
    pub(crate) kept_by_library: Vec<String>,
}

impl Spec {
    /// Blocks of 8 tokens on the host, few threads, small chunks, and deadlines that no test waits out.
    pub fn new(model: &Model, topology: &str) -> Self {
        let spec = Self {
            model: model.clone(),
            topology: topology.into(),
            ranks: topology.parse::<Topology>().expect("a valid topology").size(),
            layout: Layout::V2.to_string(),
            block_tokens: 8,
            capacity_tokens: 256,
            memory: Memory::Host,
            gpu: 0,
            descriptor_limit: None,
            settings: BTreeMap::new(),
            file: None,
            variables: BTreeMap::new(),
            launcher: Vec::new(),
            kept_by_library: Vec::new(),
        };
        ["lease", "transfer_timeout", "peer_timeout", "connect_timeout", "group_timeout", "status_wait"]
            .into_iter()
            .fold(spec, |spec, deadline| spec.set(&format!("{deadline}_ms"), 600_000))
            .set("shutdown_timeout_ms", 30_000)
            .set("streams", 1)
            .set("copy_threads", 1)
            .set("chunk_bytes", 20_000)
    }

    /// Sets one key of the settings.
    pub fn set(mut self, key: &str, value: impl Display) -> Self {
        self.settings.insert(key.into(), value.to_string());
        self
    }

    /// Allows only this transport.
    pub fn over(self, transport: &str) -> Self {
        self.set("transports", transport)
    }

    /// Gives the model values that can be compressed, and asks for compression at any speed.
    pub fn compressed(self) -> Self {
        Self { model: crate::models::compressible(&self.model), ..self }.set("compression", "always")
    }

    /// Takes all settings from a file instead.
    pub fn settings_file(self, file: PathBuf) -> Self {
        Self { file: Some(file), ..self }
    }

    /// Gives the ranks' processes a variable. Without one they ignore their environment.
    pub fn variable(mut self, name: &str, value: &str) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// Excuses the threads, descriptors and mappings with `name` in theirs: a C library keeps them until exit.
    pub fn library_keeps(mut self, name: &str) -> Self {
        self.kept_by_library.push(name.into());
        self
    }

    /// Gives each rank's process a process namespace of its own, as a container has.
    pub fn in_container(mut self) -> Self {
        self.launcher
            .extend(["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"].map(String::from));
        self
    }

    /// Starts only the first `ranks` ranks of the topology.
    pub fn ranks(self, ranks: u32) -> Self {
        Self { ranks, ..self }
    }

    /// Sets the memory order.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout: layout.to_string(), ..self }
    }

    /// Sets the block size.
    pub fn block_tokens(self, block_tokens: u32) -> Self {
        Self { block_tokens, ..self }
    }

    /// Sets the pools' size.
    pub fn capacity_tokens(self, capacity_tokens: u32) -> Self {
        Self { capacity_tokens, ..self }
    }

    /// Sets where the pools come from.
    pub fn memory(self, memory: Memory) -> Self {
        Self { memory, ..self }
    }

    /// Puts the manager's cache on this GPU.
    pub fn on_gpu(self, gpu: u32) -> Self {
        Self { memory: Memory::Gpu, gpu, ..self }
    }

    /// Starts the ranks' processes as under `ulimit -n`.
    pub fn descriptor_limit(self, limit: u64) -> Self {
        Self { descriptor_limit: Some(limit), ..self }
    }

    /// The settings, before any variable.
    pub fn settings(&self) -> Result<Settings> {
        let lines: Vec<_> = self.settings.iter().map(|(key, value)| format!("{key} = {value:?}")).collect();
        match &self.file {
            Some(file) => Settings::from_file(file),
            None => Settings::from_toml(&lines.join("\n")),
        }
    }

    /// A rank's allocator and its cache. With the engine's own memory, the manager only deals out ids.
    pub fn cache(&self, rank: u32) -> Result<(KvCacheManager, KvCache)> {
        let manager = KvCacheManager::builder(&self.model)
            .rank(self.topology().rank(rank))
            .device(if self.memory == Memory::Gpu { Device::Cuda(self.gpu) } else { Device::Host })
            .layout(self.layout.parse()?)
            .block_tokens(self.block_tokens)
            .capacity_tokens(self.capacity_tokens)
            .build()?;
        manager.shuffle_free_pages(u64::from(rank + self.ranks));
        let description = manager.description();
        let cache = match self.memory.allocator() {
            None => KvCache::clone(&manager),
            Some(allocator) => {
                let regions = self.allocate(allocator, description.region_bytes())?;
                KvCache::new(
                    &self.model,
                    description.holding().clone(),
                    description.table().clone(),
                    regions,
                )?
            }
        };
        Ok((manager, cache))
    }

    pub(crate) fn topology(&self) -> Topology {
        self.topology.parse().expect("a valid topology")
    }

    fn allocate(&self, allocator: Allocator, sizes: &[u64]) -> Result<Vec<Region>> {
        if self.memory != Memory::OneCudaMalloc {
            return sizes.iter().map(|&size| allocator.allocate(OFFSET_IN_ALLOCATION, size)).collect();
        }
        let whole = allocator.allocate(OFFSET_IN_ALLOCATION, sizes.iter().sum())?;
        let mut end = 0;
        let next = |size: &u64| {
            end += size;
            whole.slice(end - size..end)
        };
        sizes.iter().map(next).collect()
    }
}
