//! Stands on the path of TCP connections. It records their bytes, and can damage one place in them.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

/// How many bytes are replayed, or change places.
const RUN: usize = 8;

/// Passes connections on until it is dropped.
pub struct Tap {
    /// Where it listens.
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

/// One direction of one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    /// Connections count from 0, as they come.
    pub connection: usize,
    /// Whether its bytes come from the end that has dialled.
    pub is_from_dialler: bool,
}

/// What happens to the bytes at an offset of a flow.
#[derive(Clone, Copy, Debug)]
pub struct Damage {
    /// Where.
    pub flow: Flow,
    /// How many bytes pass unharmed before.
    pub offset: usize,
    /// What.
    pub harm: Harm,
}

/// A way to damage a flow.
#[derive(Clone, Copy, Debug)]
pub enum Harm {
    /// One bit changes.
    Flip,
    /// One byte is lost.
    Drop,
    /// The bytes before it come again.
    Replay,
    /// One byte comes after those that should follow it.
    Reorder,
}

struct Shared {
    damage: Option<Damage>,
    recorded: Mutex<Vec<(Flow, Vec<u8>)>>,
    is_dropped: AtomicBool,
}

impl Harm {
    /// Each of them.
    pub const ALL: [Self; 4] = [Self::Flip, Self::Drop, Self::Replay, Self::Reorder];
}

impl Tap {
    /// Listens on `address`, and passes each connection on to `target`.
    pub fn new(address: SocketAddr, target: SocketAddr, damage: Option<Damage>) -> Self {
        let listener = TcpListener::bind(address).expect("a free port");
        let shared = Arc::new(Shared { damage, recorded: Mutex::default(), is_dropped: false.into() });
        let tap = Self { address: listener.local_addr().expect("an address"), shared: shared.clone() };
        thread::spawn(move || {
            for (connection, near) in listener.incoming().flatten().enumerate() {
                if shared.is_dropped.load(Ordering::Relaxed) {
                    return;
                }
                let Ok(far) = TcpStream::connect(target) else { continue };
                let copy = |stream: &TcpStream| stream.try_clone().expect("a descriptor");
                for (from, to, is_from_dialler) in [(copy(&near), copy(&far), true), (far, near, false)] {
                    let shared = shared.clone();
                    thread::spawn(move || {
                        let _ = shared.forward(Flow { connection, is_from_dialler }, &from, &to);
                        to.shutdown(Shutdown::Write)
                    });
                }
            }
        });
        tap
    }

    /// Each flow so far, with its bytes as they were sent.
    pub fn recorded(&self) -> Vec<(Flow, Vec<u8>)> {
        self.shared.recorded.lock().expect("the record").clone()
    }

    /// Whether any flow has held `bytes`.
    pub fn has_seen(&self, bytes: &[u8]) -> bool {
        self.recorded().iter().any(|(_, flow)| flow.windows(bytes.len()).any(|window| window == bytes))
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.shared.is_dropped.store(true, Ordering::Relaxed);
        // This wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

impl Shared {
    fn forward(&self, flow: Flow, mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
        to.set_nodelay(true)?;
        let mut damage = self.damage.filter(|damage| damage.flow == flow);
        let mut buffer = vec![0; 64 << 10];
        let index = {
            let mut recorded = self.recorded.lock().expect("the record");
            recorded.push((flow, Vec::new()));
            recorded.len() - 1
        };
        loop {
            let len = from.read(&mut buffer)?;
            if len == 0 {
                return Ok(());
            }
            let mut bytes = buffer[..len].to_vec();
            {
                let (_, so_far) = &mut self.recorded.lock().expect("the record")[index];
                let start = so_far.len();
                so_far.extend(&bytes);
                if let Some(Damage { offset, harm, .. }) =
                    damage.take_if(|damage| damage.offset < start + len)
                {
                    harm.apply(&mut bytes, offset - start, &so_far[..offset]);
                }
            }
            to.write_all(&bytes)?;
        }
    }
}

impl Harm {
    fn apply(self, bytes: &mut Vec<u8>, at: usize, earlier: &[u8]) {
        match self {
            Self::Flip => bytes[at] ^= 4,
            Self::Drop => _ = bytes.remove(at),
            Self::Replay => _ = bytes.splice(at..at, earlier[earlier.len().saturating_sub(RUN)..].to_vec()),
            Self::Reorder => {
                let end = bytes.len().min(at + RUN);
                bytes[at..end].rotate_left(1);
            }
        }
    }
}
