//! An open NIC, and the memory that is registered with it.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use disagg_core::{Result, ensure};
use disagg_memory::{Device, Region};
use disagg_transport::native::keeping_signal_handlers;
use disagg_transport::onesided::Witness;
use disagg_transport::random_id;
use serde::{Deserialize, Serialize};

use super::object::Object;
use super::{Endpoint, Nic};
use crate::sys::*;

/// libfabric's own `OFI_MR_NOCACHE`, which is the same from 1.17 to 2.6 but in no public header. Without it, `verbs` keeps a
/// closed registration and its key, and gives it out again for other memory that has come to lie at the same address.
const BYPASS_CACHE: u64 = 1 << 60;

pub struct Domain {
    pub(super) object: Object<fid_domain>,
    pub(super) fabric: Object<fid_fabric>,
    pub(super) nic: Nic,
    /// For providers that leave keys to us. It starts anywhere, so that a stranger cannot guess one.
    next_key: AtomicU64,
}

/// What writes may do with registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Source,
    Target,
    Both,
}

/// GPU memory as a file. All cards are given the same one, since the driver maps each file into the GPU's PCIe window anew.
#[derive(Clone)]
pub struct DmaBuf {
    region: Region,
    file: Arc<OwnedFd>,
    /// Where the region starts in the file.
    offset: u64,
}

impl DmaBuf {
    pub fn export(region: Region, nic: &Nic) -> Result<Self> {
        ensure!(nic.api().level() >= NEWEST_API, Unavailable, "dma-bufs need libfabric 1.20");
        let (file, offset) = region.dma_buf()?;
        Ok(Self { region, file: Arc::new(file), offset })
    }
}

/// What a peer needs in order to write to registered memory.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Key {
    /// The address of its first byte: virtual, or zero where the provider takes offsets.
    pub base: u64,
    pub key: u64,
}

/// Registered memory. It keeps that memory and its domain alive.
pub struct Registration {
    object: Object<fid_mr>,
    pub(super) region: Region,
    /// A provider may use the descriptor for as long as the registration lasts.
    dma_buf: Option<Arc<OwnedFd>>,
    pub(super) domain: Arc<Domain>,
    witness: Option<Witness>,
}

impl Domain {
    pub fn open(nic: &Nic) -> Result<Arc<Self>> {
        let api = nic.api();
        let info = nic.info();
        let next_key = random_id()?.into();
        // SAFETY: the description is the library's own, and we keep it for as long as the objects.
        keeping_signal_handlers(|| unsafe {
            let fabric =
                Object::open(api, "fi_fabric", |out| (api.fabric)((*info).fabric_attr, out, null_mut()))?;
            let open = (*(*fabric.raw()).ops).domain;
            let object = Object::open(api, "fi_domain", |out| open(fabric.raw(), info, out, null_mut()))?;
            Ok(Arc::new(Self { object, fabric, nic: nic.clone(), next_key }))
        })
    }

    pub fn nic(&self) -> &Nic {
        &self.nic
    }

    /// Registers memory by its address. GPU memory must lie in one allocation.
    pub fn register(self: &Arc<Self>, region: Region, access: Access) -> Result<Registration> {
        let range = iovec { iov_base: region.as_ptr().cast(), iov_len: region.len() as usize };
        // SAFETY: the range is the region's.
        unsafe { self.register_as(region, access, (&raw const range).cast(), None) }
    }

    /// Registers GPU memory as a dma-buf, which needs no kernel module for peer memory.
    pub fn register_dma_buf(self: &Arc<Self>, dma_buf: DmaBuf, access: Access) -> Result<Registration> {
        let DmaBuf { region, file, offset } = dma_buf;
        let base_addr = region.as_ptr().wrapping_sub(offset as usize).cast();
        let range = fi_mr_dmabuf { fd: file.as_raw_fd(), offset, len: region.len() as usize, base_addr };
        // SAFETY: the range is the region's, in that file.
        unsafe { self.register_as(region, access, (&raw const range).cast(), Some(file)) }
    }

    /// # Safety
    /// `range` must describe `region`: as a [`fi_mr_dmabuf`] if there is a file, or else as an [`iovec`].
    unsafe fn register_as(
        self: &Arc<Self>,
        region: Region,
        access: Access,
        range: *const c_void,
        dma_buf: Option<Arc<OwnedFd>>,
    ) -> Result<Registration> {
        // The top bit stays clear, since a key of all ones means none.
        let key_mask = u64::MAX >> (65 - 8 * self.nic.key_bytes.clamp(1, 8));
        let mut attributes = fi_mr_attr {
            mr_iov: range,
            iov_count: 1,
            // Where EFA emulates a write, the target's card reads the bytes in, which takes `FI_RECV`.
            access: match access {
                Access::Source => FI_WRITE,
                Access::Target => FI_REMOTE_WRITE | FI_RECV,
                Access::Both => FI_WRITE | FI_REMOTE_WRITE | FI_RECV,
            },
            requested_key: self.next_key.fetch_add(1, Ordering::Relaxed) & key_mask,
            ..Default::default()
        };
        if let Device::Cuda(ordinal) = region.device() {
            attributes.iface = FI_HMEM_CUDA;
            attributes.device.0[0] = ordinal as i32;
        }
        let mut flags = if dma_buf.is_some() { FI_MR_DMABUF } else { 0 };
        if self.nic.is_verbs() {
            flags |= BYPASS_CACHE;
        }
        // SAFETY: the domain is open, and the registration keeps the memory alive.
        let object = unsafe {
            let register = (*(*self.object.raw()).mr).regattr;
            let open = |out| register(self.object.fid(), &raw const attributes, flags, out);
            Object::open(self.nic.api(), "fi_mr_regattr", open)
        };
        let object = object.map_err(|error| error.context(format_args!("registering {region:?}")))?;
        Ok(Registration { object, region, dma_buf, domain: self.clone(), witness: None })
    }
}

impl Registration {
    pub fn len(&self) -> u64 {
        self.region.len()
    }

    /// Keeps `witness` until the key is gone.
    pub fn witnessed_by(mut self, witness: Option<&Witness>) -> Self {
        self.witness = witness.cloned();
        self
    }

    /// The key for the peer. If the provider binds registrations to endpoints, there is none until one has
    /// [adopted](Endpoint::adopt) this registration.
    pub fn key(&self) -> Result<Key> {
        // SAFETY: it is open until it is dropped.
        let key = unsafe { (*self.object.raw()).key };
        ensure!(key != FI_KEY_NOTAVAIL, Device, "the provider gave no key for registered memory");
        let is_virtual = self.domain.nic.mr_mode & FI_MR_VIRT_ADDR != 0;
        let base = if is_virtual { self.region.as_ptr().addr() as u64 } else { 0 };
        Ok(Key { base, key })
    }

    pub(super) fn descriptor(&self) -> *mut c_void {
        // SAFETY: it is open until it is dropped.
        unsafe { (*self.object.raw()).mem_desc }
    }

    pub(super) fn bind(&self, endpoint: &Endpoint) -> Result<()> {
        let api = self.domain.nic.api();
        // SAFETY: both are open, and enabling takes no argument.
        unsafe {
            api.check("fi_mr_bind", self.object.bind(&endpoint.object, 0))?;
            api.check("fi_mr_enable", self.object.control(FI_ENABLE, null_mut()))?;
        }
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.object.close() {
            tracing::error!("{:?} stay allocated, since libfabric does not deregister them", self.region);
            std::mem::forget((
                self.region.clone(),
                self.dma_buf.take(),
                self.domain.clone(),
                self.witness.take(),
            ));
        }
    }
}
