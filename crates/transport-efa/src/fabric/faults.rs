//! An event queue, for the failures of what EFA does on its own, such as greeting a peer. EFA aborts the process
//! if an endpoint has none.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use disagg_core::{Result, error};

use super::Domain;
use super::object::Object;
use crate::sys::*;

pub(super) struct Faults {
    pub object: Object<fid_eq>,
    domain: Arc<Domain>,
}

impl Faults {
    pub fn open(domain: &Arc<Domain>) -> Result<Self> {
        let raw = domain.fabric.raw();
        let mut attributes = fi_eq_attr { wait_obj: FI_WAIT_NONE, ..Default::default() };
        // SAFETY: the fabric is open, and the queue keeps it so.
        let object = unsafe {
            let open = |out| ((*(*raw).ops).eq_open)(raw, &raw mut attributes, out, null_mut());
            Object::open(domain.nic.api(), "fi_eq_open", open)?
        };
        Ok(Self { object, domain: domain.clone() })
    }

    /// Fails if the next event is an error, and discards any other.
    pub fn check(&mut self) -> Result<()> {
        let api = self.domain.nic.api();
        let raw = self.object.raw();
        let mut kind = 0;
        let mut event = [0_u64; 8];
        let mut entry = fi_eq_err_entry::default();
        // SAFETY: the queue is open, and the buffer is as long as we say.
        let result = unsafe {
            ((*(*raw).ops).read)(raw, &raw mut kind, event.as_mut_ptr().cast(), size_of_val(&event), 0)
        } as c_int;
        match -result {
            FI_EAGAIN => Ok(()),
            // SAFETY: the queue is open, and the entry offers no buffer to be filled.
            FI_EAVAIL if unsafe { ((*(*raw).ops).readerr)(raw, &raw mut entry, 0) } > 0 => {
                let cause = api.error("the card's own exchange with the peer", entry.err);
                Err(error!(PeerLost, "{cause}: provider error {}", entry.prov_errno))
            }
            _ => {
                api.check("fi_eq_read", result)?;
                Ok(())
            }
        }
    }
}
