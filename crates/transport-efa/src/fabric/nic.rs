//! Asks a provider for its NICs, and what each allows.

use std::ffi::{CString, c_int};
use std::net::IpAddr;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use disagg_core::{Result, ensure, error};
use disagg_transport::native::keeping_signal_handlers;

use super::api::text;
use super::{Api, MAX_PIECES};
use crate::sys::*;

/// The registration modes that we can obey.
const MODES: c_int =
    FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_HMEM;

/// EFA pins a packet buffer for each place in its queues, which at its own sizes comes to 110 MB for an endpoint.
const EFA_QUEUE: usize = 512;

/// One domain of a provider: a card or, for a provider in software, a network interface.
#[derive(Clone)]
pub struct Nic {
    /// With its layers, as in `tcp;ofi_rxm`.
    pub provider: String,
    pub name: String,
    /// As sysfs spells it.
    pub pci_address: Option<String>,
    /// Whether endpoints have IP addresses.
    pub uses_ip: bool,
    pub largest_write: u64,
    /// How many pieces one write may gather and scatter.
    pub pieces: usize,
    pub transmit_queue: usize,
    pub receive_queue: usize,
    pub(super) mr_mode: c_int,
    pub(super) key_bytes: usize,
    pub(super) av_type: c_int,
    list: Arc<Infos>,
    index: usize,
}

/// What the library has allocated, in the order of its `next` pointers.
struct Infos {
    api: Api,
    entries: Vec<*mut fi_info>,
}

// SAFETY: the entries are plain memory that is only read once they are shared.
unsafe impl Send for Infos {}
// SAFETY: as for `Send`.
unsafe impl Sync for Infos {}

impl Drop for Infos {
    fn drop(&mut self) {
        if let Some(&head) = self.entries.first() {
            // SAFETY: the list is ours, and its head frees all of it.
            unsafe { (self.api.freeinfo)(head) };
        }
    }
}

impl Nic {
    /// The provider's NICs that can do RDM writes with completion data, perhaps none. With `source`, those that
    /// listen there.
    pub fn list(api: Api, provider: &str, gpu_memory: bool, source: Option<IpAddr>) -> Result<Vec<Self>> {
        let list = Arc::new(keeping_signal_handlers(|| query(api, provider, gpu_memory, source))?);
        let mut nics = Vec::<Self>::new();
        for nic in (0..list.entries.len()).map(|index| Self::describe(&list, index)) {
            // The best way to use a NIC is listed first, and the others follow.
            let is_new = |known: &Self| known.provider == nic.provider && known.name != nic.name;
            if nics.iter().all(is_new) {
                nics.push(nic);
            }
        }
        Ok(nics)
    }

    fn describe(list: &Arc<Infos>, index: usize) -> Self {
        // SAFETY: an entry has all its attributes, but for those of the card, which are checked.
        unsafe {
            let info = &*list.entries[index];
            let transmit = &*info.tx_attr;
            let domain = &*info.domain_attr;
            let bus = info.nic.as_ref().and_then(|nic| nic.bus_attr.as_ref());
            let pci_address = bus.filter(|bus| bus.bus_type == FI_BUS_PCI).map(|bus| {
                let fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr;
                format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}")
            });
            let provider = text((*info.fabric_attr).prov_name);
            // EFA takes more, but then emulates a write with completion data by sends.
            let pieces = if provider == "efa" { 1 } else { transmit.iov_limit.min(transmit.rma_iov_limit) };
            Self {
                provider,
                name: text(domain.name),
                pci_address,
                uses_ip: [FI_SOCKADDR_IN, FI_SOCKADDR_IN6].contains(&info.addr_format),
                largest_write: (*info.ep_attr).max_msg_size as u64,
                pieces: pieces.clamp(1, MAX_PIECES),
                transmit_queue: transmit.size,
                receive_queue: (*info.rx_attr).size,
                mr_mode: domain.mr_mode,
                key_bytes: domain.mr_key_size,
                av_type: domain.av_type,
                list: list.clone(),
                index,
            }
        }
    }

    /// The provider, as users know it.
    pub fn provider_name(&self) -> &str {
        if self.provider == "net" { "tcp (as net)" } else { &self.provider }
    }

    /// Whether it is a card, which moves bytes without our cores.
    pub fn is_card(&self) -> bool {
        self.pci_address.is_some() || self.is_efa()
    }

    pub fn is_efa(&self) -> bool {
        self.provider == "efa"
    }

    /// Whether its registrations pin memory, and give keys that hardware checks. Soft-RoCE has no PCI address.
    pub fn has_hardware_keys(&self) -> bool {
        self.is_efa() || self.is_verbs()
    }

    pub(super) fn is_verbs(&self) -> bool {
        self.provider.starts_with("verbs")
    }

    /// Whether it places bytes only during the receiver's own calls.
    pub fn ends_in_the_receiver(&self) -> bool {
        ["tcp", "net", "tcp;ofi_rxm", "net;ofi_rxm"].contains(&&*self.provider)
    }

    /// Whether each link costs buffers that no hint can shrink: 16 MiB with `tcp`, and twice that under RxM.
    pub fn has_large_buffers(&self) -> bool {
        self.provider == "tcp" || self.is_under_rxm()
    }

    /// RxM is the layer that gives a connected provider, such as `verbs`, its RDM endpoints.
    pub(super) fn is_under_rxm(&self) -> bool {
        self.provider.ends_with(";ofi_rxm")
    }

    /// Before 2.2, EFA leaves a closed endpoint's emulated writes on a list of its domain's, freed. Any other endpoint's
    /// poll would walk that list.
    pub fn lets_senders_share_a_domain(&self) -> bool {
        !self.is_efa() || self.api().is_at_least(2, 2)
    }

    /// RxM over TCP dereferences null if a connection ends inside a write that has completion data.
    pub fn takes_completion_data(&self) -> bool {
        !["tcp;ofi_rxm", "net;ofi_rxm"].contains(&&*self.provider)
    }

    /// EFA grants one since 2.5, but only its blocking read arms that again. It would stay readable for good, as that of
    /// `net` does.
    pub(super) fn has_wait_object(&self) -> bool {
        !self.is_efa() && self.provider != "net"
    }

    /// Whether a registration serves one endpoint only.
    pub fn binds_registrations(&self) -> bool {
        self.mr_mode & FI_MR_ENDPOINT != 0
    }

    pub(super) fn api(&self) -> &Api {
        &self.list.api
    }

    pub(super) fn info(&self) -> *mut fi_info {
        self.list.entries[self.index]
    }
}

fn query(api: Api, provider: &str, gpu_memory: bool, source: Option<IpAddr>) -> Result<Infos> {
    let name = CString::new(provider).map_err(|_| error!(Invalid, "the provider's name has a zero byte"))?;
    let node = source.and_then(|ip| CString::new(ip.to_canonical().to_string()).ok());
    let flags = if node.is_some() { FI_SOURCE | FI_NUMERICHOST } else { 0 };
    let node = node.as_ref().map_or(null(), |node| node.as_ptr());
    // SAFETY: duplicating null gives zeroed hints with all their attributes. Our string is taken out of them
    // before they are freed, and the answer is a list that ends with null.
    unsafe {
        let hints = (api.dupinfo)(null());
        let mut next = null_mut();
        ensure!(!hints.is_null(), Exhausted, "libfabric is out of memory");
        (*hints).caps = FI_MSG | FI_RMA | FI_WRITE | FI_REMOTE_WRITE | if gpu_memory { FI_HMEM } else { 0 };
        if provider.eq_ignore_ascii_case("efa") {
            // Or else each domain opens an inner one of `shm`. Peers on this host are still reached, by the card.
            (*hints).caps |= FI_REMOTE_COMM;
            (*(*hints).tx_attr).size = EFA_QUEUE;
            (*(*hints).rx_attr).size = EFA_QUEUE;
        }
        // Without `FI_CONTEXT2`, which keeps the `efa-direct` fabric off the list.
        (*hints).mode = FI_CONTEXT;
        (*(*hints).ep_attr).kind = FI_EP_RDM;
        let domain = &mut *(*hints).domain_attr;
        domain.threading = FI_THREAD_SAFE;
        domain.mr_mode = MODES;
        domain.cq_data_size = size_of::<u32>();
        (*(*hints).fabric_attr).prov_name = name.as_ptr().cast_mut();
        let result = (api.getinfo)(api.level(), node, null(), flags, hints, &raw mut next);
        (*(*hints).fabric_attr).prov_name = null_mut();
        (api.freeinfo)(hints);

        let mut entries = Vec::new();
        if result != -FI_ENODATA {
            api.check("fi_getinfo", result)?;
            while !next.is_null() {
                entries.push(next);
                next = (*next).next;
            }
        }
        Ok(Infos { api, entries })
    }
}
