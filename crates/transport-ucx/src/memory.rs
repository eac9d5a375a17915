//! Registered memory, ours and the peer's.

use std::ptr::null_mut;
use std::sync::Arc;

use disagg_core::planner::Address;
use disagg_core::{ErrorKind, Result, ensure};
use disagg_memory::{Device, Region};
use disagg_transport::freed_aside;
use disagg_transport::onesided::{Found, Segment, Witness, find_segment};
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::sys::{self, Handle};

/// One allocation of ours, which it keeps alive.
pub struct Registration {
    context: Arc<Context>,
    pub region: Region,
    pub handle: Handle,
    /// A pool's. It is dropped once the memory is unmapped, which with UCX's cache off deregisters it at once.
    _witness: Option<Witness>,
}

// SAFETY: the handle never changes, and its context is locked by the calls that take it.
unsafe impl Send for Registration {}
// SAFETY: as for `Send`.
unsafe impl Sync for Registration {}

impl Registration {
    pub fn new(context: &Arc<Context>, region: Region, witness: Option<Witness>) -> Result<Arc<Self>> {
        let _current = context.device.enter()?;
        let mut handle = null_mut();
        let params = sys::MemMapParams {
            field_mask: sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | sys::UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address: region.as_ptr(),
            length: region.len() as usize,
            memory_type: memory_type(&region),
            ..Default::default()
        };
        // SAFETY: the memory is the region's, which is kept until it is unmapped.
        let status = unsafe { (context.api.ucp_mem_map)(context.handle, &params, &mut handle) };
        context.api.check(status, ErrorKind::Device, &format!("register {region:?} (see ulimit -l)"))?;
        Ok(Arc::new(Self { context: context.clone(), region, handle, _witness: witness }))
    }

    pub fn key(&self) -> Result<Key> {
        let Context { api, handle, device } = &*self.context;
        let mut bytes = null_mut();
        let mut len = 0;
        let _current = device.enter()?;
        // SAFETY: the handle is this context's. The call yields `len` bytes, which are copied and released.
        let packed = unsafe {
            let status = (api.ucp_rkey_pack)(*handle, self.handle, &mut bytes, &mut len);
            api.check(status, ErrorKind::Device, "pack a memory key")?;
            let packed = std::slice::from_raw_parts(bytes, len).to_vec();
            (api.ucp_rkey_buffer_release)(bytes);
            packed
        };
        Ok(Key { address: self.region.as_ptr().expose_provenance() as u64, len: self.region.len(), packed })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _current = self.context.device.enter();
        // SAFETY: each operation holds its registration until it has ended.
        unsafe { (self.context.api.ucp_mem_unmap)(self.context.handle, self.handle) };
    }
}

/// Plain memory for a ring. Freeing a GPU's waits for all of its work, so that is left to a thread that may block.
pub fn allocate(device: Device, len: u64) -> Result<Region> {
    freed_aside(Region::allocate_plain(device, len)?)
}

pub fn memory_type(region: &Region) -> u32 {
    if region.device().is_gpu() { sys::UCS_MEMORY_TYPE_CUDA } else { sys::UCS_MEMORY_TYPE_HOST }
}

/// What a peer needs in order to write to a [`Registration`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    pub address: u64,
    pub len: u64,
    #[serde(with = "serde_bytes")]
    pub packed: Vec<u8>,
}

/// An offset in a [`Registration`] of ours, or in the peer's memory behind a [`Key`].
pub struct Place<T> {
    pub memory: Arc<T>,
    pub offset: u64,
}

impl<T> Place<T> {
    pub fn new(memory: &Arc<T>, offset: u64) -> Self {
        Self { memory: memory.clone(), offset }
    }
}

/// Bytes that go between our memory and the peer's.
pub struct Operation {
    pub ours: Place<Registration>,
    pub theirs: Place<Key>,
    pub len: u64,
}

impl Operation {
    /// Its address at the peer.
    pub fn target(&self) -> u64 {
        self.theirs.memory.address.wrapping_add(self.theirs.offset)
    }

    /// Drops its first `len` bytes, which have been sent.
    pub fn advance(&mut self, len: u64) {
        self.ours.offset += len;
        self.theirs.offset += len;
        self.len -= len;
    }

    /// A read into `scratch` that covers this operation's last byte at the peer. It is as long as `scratch`, unless
    /// the peer's allocation is shorter.
    pub fn read_back(&self, scratch: &Arc<Registration>) -> Self {
        let key = &self.theirs.memory;
        let end = self.theirs.offset.saturating_add(self.len);
        let len = scratch.region.len().min(key.len);
        Self { ours: Place::new(scratch, 0), theirs: Place::new(key, end.saturating_sub(len)), len }
    }
}

/// A rank's pools, each cut into its allocations, since CUDA IPC and network cards take one at a time.
pub struct Pools<T>(Vec<Segment<Arc<T>>>);

impl<T> Pools<T> {
    fn new(pools: Vec<Vec<Arc<T>>>, len_of: impl Fn(&T) -> u64) -> Self {
        let mut segments = Vec::new();
        for (region, allocations) in pools.into_iter().enumerate() {
            let mut offset = 0_u64;
            for handle in allocations {
                let len = len_of(&handle);
                segments.push(Segment { region, offset, len, handle });
                offset = offset.saturating_add(len);
            }
        }
        Self(segments)
    }

    pub fn find(&self, address: Address) -> Result<Found<'_, Arc<T>>> {
        find_segment(&self.0, address)
    }

    /// The first allocation of each pool.
    pub fn samples(&self) -> impl Iterator<Item = &Arc<T>> {
        self.0.iter().filter(|segment| segment.offset == 0).map(|segment| &segment.handle)
    }
}

impl Pools<Registration> {
    pub fn register(context: &Arc<Context>, pools: &[Region], witness: &Witness) -> Result<Self> {
        let register = |pool: &Region| {
            let parts = pool.allocations()?.into_iter();
            parts.map(|part| Registration::new(context, part, Some(witness.clone()))).collect()
        };
        Ok(Self::new(pools.iter().map(register).collect::<Result<_>>()?, |part| part.region.len()))
    }

    pub fn keys(&self) -> Result<Vec<Vec<Key>>> {
        let mut keys = Vec::new();
        for segment in &self.0 {
            keys.resize(segment.region + 1, Vec::new());
            keys[segment.region].push(segment.handle.key()?);
        }
        Ok(keys)
    }
}

impl Pools<Key> {
    pub fn of_peer(keys: Vec<Vec<Key>>) -> Result<Self> {
        ensure!(keys.iter().flatten().all(|key| key.len > 0), Protocol, "the peer offered an empty pool");
        let pools = keys.into_iter().map(|pool| pool.into_iter().map(Arc::new).collect()).collect();
        Ok(Self::new(pools, |key| key.len))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_is_found_in_its_allocation_or_not_at_all() {
        let pools = Pools::new(vec![vec![Arc::new(10), Arc::new(20)], vec![]], |len: &u64| *len);
        let find = |region, offset| {
            let found = pools.find(Address { region, offset }).ok()?;
            Some((**found.handle, found.offset, found.room))
        };
        assert_eq!([find(0, 9), find(0, 10), find(0, 29)], [(10, 9, 1), (20, 0, 20), (20, 19, 1)].map(Some));
        assert_eq!([find(0, 30), find(0, u64::MAX), find(1, 0), find(2, 0)], [None; 4]);
    }
}
