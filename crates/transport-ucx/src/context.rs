//! A UCP context: the transports that are open, and the owner of registrations and workers.

use std::ffi::CString;
use std::ptr::{null, null_mut};

use disagg_core::{ErrorKind, Result, error};
use disagg_memory::Device;
use disagg_transport::native::keeping_signal_handlers;

use crate::lanes::Lanes;
use crate::sys::{self, Api, Handle};

/// A variable of UCX without its `UCX_`, and its value. It overrides the environment, for one context.
pub type Setting = (String, String);

pub struct Context {
    pub api: Api,
    pub device: Device,
    pub handle: Handle,
}

// SAFETY: the library is built for threads, and the context is made with its lock switched on.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    /// Opens the transports. This opens no port: only workers do.
    pub fn open(api: Api, device: Device, settings: &[Setting]) -> Result<Self> {
        let _current = device.enter()?;
        let params = sys::Params {
            field_mask: sys::UCP_PARAM_FIELD_FEATURES | sys::UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            features: sys::UCP_FEATURE_RMA | sys::UCP_FEATURE_AM | sys::UCP_FEATURE_WAKEUP,
            mt_workers_shared: 1,
            ..Default::default()
        };
        keeping_signal_handlers(|| {
            let config = Config::read(api)?;
            let mut handle = null_mut();
            for setting in settings {
                config.set(setting)?;
            }
            let (major, minor) = sys::API_VERSION;
            // SAFETY: the parameters and the configuration are valid, and are copied.
            let status = unsafe { (api.ucp_init_version)(major, minor, &params, config.handle, &mut handle) };
            api.check(status, ErrorKind::Unavailable, "start (see UCX_TLS and UCX_NET_DEVICES)")?;
            Ok(Self { api, device, handle })
        })
    }

    /// The lanes that its endpoints can choose from.
    pub fn lanes(&self) -> Lanes {
        // SAFETY: the context and the stream are open.
        let print = |stream| unsafe { (self.api.ucp_context_print_info)(self.handle, stream) };
        Lanes::of_context(&sys::printed(print))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _current = self.device.enter();
        // SAFETY: each worker and registration holds the context, so none is left.
        unsafe { (self.api.ucp_cleanup)(self.handle) };
    }
}

struct Config {
    api: Api,
    handle: Handle,
}

impl Config {
    fn read(api: Api) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the prefix and the file name may be null.
        let status = unsafe { (api.ucp_config_read)(null(), null(), &mut handle) };
        api.check(status, ErrorKind::Invalid, "read the UCX_ variables")?;
        Ok(Self { api, handle })
    }

    fn set(&self, (name, value): &Setting) -> Result<()> {
        let text = |text: &str| CString::new(text).map_err(|_| error!(Invalid, "{name} has a zero byte"));
        // SAFETY: both strings end with a zero, and are copied.
        let status =
            unsafe { (self.api.ucp_config_modify)(self.handle, text(name)?.as_ptr(), text(value)?.as_ptr()) };
        self.api.check(status, ErrorKind::Invalid, &format!("set {name} to {value}"))
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: it is ours, and a context keeps no pointer to it.
        unsafe { (self.api.ucp_config_release)(self.handle) };
    }
}
