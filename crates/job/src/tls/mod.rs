//! Whom to trust when talking to GitLab, on the manager and on a builder alike.

mod job_files;
mod verifier;

use std::sync::{Arc, LazyLock, Mutex};

use anyhow::Context;
use pem::{EncodeConfig, LineEnding, Pem};
use reqwest::ClientBuilder;
use rustls::{
    ClientConfig,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use verifier::Verifier;
use webpki_root_certs::TLS_SERVER_ROOT_CERTS;

use crate::{Proxies, TlsPem};

/// The roots that this machine trusts beyond the built-in ones.
static LOCAL_ROOTS: LazyLock<Vec<CertificateDer<'static>>> = LazyLock::new(|| {
    let roots = rustls_native_certs::load_native_certs().certs.into_iter();
    roots.filter(|root| !TLS_SERVER_ROOT_CERTS.contains(root)).collect()
});

/// The certificates by which a client last trusted one host, up to their root.
#[derive(Clone, Debug, Default)]
pub struct SeenChain {
    host: String,
    pem: Arc<Mutex<String>>,
}

impl SeenChain {
    pub fn of(host: &str) -> Self {
        Self { host: host.trim_matches(['[', ']']).into(), ..Self::default() }
    }

    pub fn pem(&self) -> String {
        self.pem.lock().expect("nothing panics under this lock").clone()
    }
}

impl TlsPem {
    /// A client that trusts the system's roots, the built-in ones and `ca`, and shows the client certificate.
    pub fn http_client(&self) -> anyhow::Result<ClientBuilder> {
        self.http_client_noting(SeenChain::default())
    }

    /// As in gitlab-runner, a file that holds nothing usable is passed over. [`Self::flaws`] names those.
    pub fn http_client_noting(&self, seen: SeenChain) -> anyhow::Result<ClientBuilder> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = Verifier::new(certificates(self.ca.as_deref()), provider.clone(), seen)?;
        let config = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let config = config.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let config = match self.identity() {
            Some(Ok(identity)) => config.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
            _ => config.with_no_client_auth(),
        };
        let proxies = Proxies::of_environment();
        let proxy = reqwest::Proxy::custom(move |url| proxies.for_url(url).cloned());
        Ok(reqwest::Client::builder().tls_backend_preconfigured(config).proxy(proxy))
    }

    /// Each key whose file is of no use, and why.
    pub fn flaws(&self) -> Vec<(&'static str, String)> {
        let is_empty = self.ca.is_some() && certificates(self.ca.as_deref()).is_empty();
        let of_ca = is_empty.then(|| ("tls-ca-file", "it holds no PEM certificate".into()));
        let of_identity = self.identity().and_then(Result::err).map(|error| ("tls-cert-file", format!("{error:#}")));
        of_ca.into_iter().chain(of_identity).collect()
    }

    fn identity(&self) -> Option<anyhow::Result<CertifiedKey>> {
        let (certificate, key) = self.certificate.as_deref().zip(self.key.as_ref())?;
        let key = PrivateKeyDer::from_pem_slice(key.expose().as_bytes()).ok();
        Some(key.context("tls-key-file holds no PEM key without a password").and_then(|key| {
            let identity = CertifiedKey::from_der(certificates(Some(certificate)), key, &aws_lc_rs::default_provider());
            identity.context("it is not a PEM certificate for the key in tls-key-file")
        }))
    }
}

pub struct LocalRoots {
    pub pem: String,
    pub checksum: u32,
}

/// The roots that this machine trusts and a builder would not.
pub fn local_roots() -> &'static LocalRoots {
    static ROOTS: LazyLock<LocalRoots> = LazyLock::new(|| {
        let pem: String = LOCAL_ROOTS.iter().map(as_pem).collect();
        LocalRoots { checksum: roots_checksum(&pem), pem }
    });
    &ROOTS
}

/// By which an agent says which roots it holds.
pub fn roots_checksum(pem: &str) -> u32 {
    crc32fast::hash(pem.as_bytes())
}

fn certificates(pem: Option<&str>) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.unwrap_or_default().as_bytes()).flatten().collect()
}

fn as_pem(certificate: &CertificateDer<'_>) -> String {
    pem::encode_config(&Pem::new("CERTIFICATE", &**certificate), EncodeConfig::new().set_line_ending(LineEnding::LF))
}
