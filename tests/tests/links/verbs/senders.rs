//! The host of the context ranks, and the other host's handle on it.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use disagg_tests::{Command, Hosting, Instance, Job, Part, Spec, View, eventually};
use disagg_transceiver::{RequestParams, Result};
use serde::{Deserialize, Serialize};

/// No cut of the fabric touches this port.
pub const PORT: u16 = 7000;

#[derive(Serialize, Deserialize)]
pub enum Order {
    Start(Box<Spec>),
    Run(Box<Command>),
    Freeze,
    Resume,
    Kill,
    PowerOff,
}

/// Gives each connection a rank of its own, for as long as the host runs.
pub fn serve() {
    for stream in TcpListener::bind((super::SENDERS, PORT)).unwrap().incoming() {
        std::thread::spawn(|| obey(stream.unwrap()));
    }
}

fn obey(stream: TcpStream) {
    let mut instance = None::<Instance>;
    for line in BufReader::new(&stream).lines().map_while(std::io::Result::ok) {
        let mut answer = Ok(View::default());
        match (serde_json::from_str(&line).unwrap(), instance.as_mut().map(|instance| &mut instance.ranks[0]))
        {
            (Order::Start(spec), _) => {
                instance = Instance::start([*spec], &Hosting::Processes).into_iter().next()
            }
            (Order::Run(command), Some(rank)) => answer = rank.attempt(&command),
            (Order::Freeze, Some(rank)) => rank.freeze(),
            (Order::Resume, Some(rank)) => rank.resume(),
            (Order::Kill, Some(rank)) => rank.kill(),
            (Order::PowerOff, _) => std::fs::write("/proc/sysrq-trigger", "o").unwrap(),
            (_, None) => panic!("no rank has been started"),
        }
        writeln!(&stream, "{}", serde_json::to_string(&answer).unwrap()).unwrap();
    }
}

/// A context rank on the other host. Dropping it kills the rank.
pub struct Sender(BufReader<TcpStream>);

impl Sender {
    pub fn start(spec: Spec) -> Self {
        let stream = eventually(|| TcpStream::connect((super::SENDERS, PORT)));
        stream.set_nodelay(true).unwrap();
        let mut sender = Self(BufReader::new(stream));
        sender.order(&Order::Start(Box::new(spec)));
        sender
    }

    /// Does not wait for an answer.
    pub fn tell(&mut self, order: &Order) {
        writeln!(self.0.get_ref(), "{}", serde_json::to_string(order).unwrap()).unwrap();
    }

    pub fn order(&mut self, order: &Order) -> View {
        self.tell(order);
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        serde_json::from_str::<Result<View>>(&line).expect("the other host's answer").unwrap()
    }

    pub fn run(&mut self, command: Command) -> View {
        self.order(&Order::Run(Box::new(command)))
    }

    /// Opens a request, and offers `part` of it.
    pub fn offer(&mut self, id: u64, tokens: u32, part: Part) -> RequestParams {
        let params = self.run(Command::Look).params.with_id(id);
        self.run(Command::Admit(Job::new(params.clone(), tokens)));
        self.run(Command::Prefill(id, part));
        params
    }
}
