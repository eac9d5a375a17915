//! A stand-in for an engine: two ranks that all-reduce without a pause, and free memory between their steps.
//!
//! They meet in a folder, where the first also counts their steps and looks for the word to stop.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::{env, fs, thread};

use disagg_core::request::Signal;
use disagg_memory::{CudaStream, Device, Region};
use disagg_tests::{Spec, eventually};
use disagg_transport::native::{Library, LibraryName};
use tempfile::TempDir;

const FOLDER: &str = "STAND_IN_ENGINE";
const GPU: Device = Device::Cuda(0);
/// As an engine does, it queues a step's kernels ahead of the GPU.
const LAYERS: usize = 4;
const BYTES: usize = 64 << 10;
const UINT8: c_int = 1;
const MAX: c_int = 2;

#[repr(C)]
struct Id([u8; 128]);
type Pointer = *mut c_void;
type GetUniqueId = unsafe extern "C" fn(*mut Id) -> c_int;
type CommInitRank = unsafe extern "C" fn(*mut Pointer, c_int, Id, c_int) -> c_int;
type AllReduce = unsafe extern "C" fn(*mut u8, *mut u8, usize, c_int, c_int, Pointer, Pointer) -> c_int;

/// The test's handle on one.
pub struct Engine(TempDir);

impl Engine {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Runs it in the two ranks of `spec`.
    pub fn inside(&self, spec: Spec) -> Spec {
        spec.variable(FOLDER, self.0.path().to_str().unwrap())
    }

    pub fn expect_progress(&self) {
        let steps = || fs::read(self.0.path().join("steps")).unwrap_or_default();
        let before = steps();
        eventually(|| (steps() != before).then_some(()).ok_or("the engine's collectives are stuck"));
    }

    pub fn stop(&self) {
        fs::write(self.0.path().join("stop"), "").unwrap();
        for rank in 0..2 {
            eventually(|| fs::metadata(self.0.path().join(format!("stopped-{rank}"))));
        }
    }
}

pub fn start_if_asked() {
    if let Some(folder) = env::var_os(FOLDER) {
        thread::spawn(move || run(Path::new(&folder)));
    }
}

fn run(folder: &Path) {
    let rank = c_int::from(fs::File::create_new(folder.join("first")).is_err());
    let publish = |name: &str, bytes: &[u8]| {
        fs::write(folder.join("draft"), bytes)
            .and_then(|()| fs::rename(folder.join("draft"), folder.join(name)))
            .unwrap();
    };
    let _entered = GPU.enter().unwrap();
    let stream = CudaStream::new(0).unwrap();
    let mut id = Id([0; _]);
    let mut comm = null_mut();
    // SAFETY: the library is NCCL, the signatures are those of `nccl.h`, and the pointers are valid.
    let all_reduce: AllReduce = unsafe {
        let nccl = Library::load(LibraryName { file: "libnccl.so.2", remedy: "" }, None).unwrap();
        if rank == 0 {
            assert_eq!(nccl.function::<GetUniqueId>(c"ncclGetUniqueId").unwrap()(&mut id), 0);
            publish("id", &id.0);
        }
        id.0.copy_from_slice(&eventually(|| fs::read(folder.join("id"))));
        assert_eq!(nccl.function::<CommInitRank>(c"ncclCommInitRank").unwrap()(&mut comm, 2, id, rank), 0);
        nccl.function(c"ncclAllReduce").unwrap()
    };
    for step in 0_u64.. {
        // Freeing it synchronises the device.
        let tensor = Region::allocate_plain(GPU, BYTES as u64).unwrap();
        tensor.fill((rank == 0 && folder.join("stop").exists()).into()).unwrap();
        for _ in 0..LAYERS {
            // SAFETY: the communicator is never destroyed, and the tensor outlives the wait below.
            let status = unsafe {
                all_reduce(tensor.as_ptr(), tensor.as_ptr(), BYTES, UINT8, MAX, comm, stream.as_raw())
            };
            assert_eq!(status, 0);
        }
        let end = stream.record().unwrap();
        let mut stop = [0];
        eventually(|| end.fired().unwrap().then_some(()).ok_or("a step is stuck"));
        tensor.read(0, &mut stop).unwrap();
        if stop == [1] {
            break;
        }
        if rank == 0 {
            publish("steps", &step.to_le_bytes());
        }
    }
    fs::write(folder.join(format!("stopped-{rank}")), "").unwrap();
}
