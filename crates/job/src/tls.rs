//! Whom to trust when talking to GitLab, on the manager and on a builder alike.

use std::sync::LazyLock;

use anyhow::{Context, ensure};
use pem::{EncodeConfig, LineEnding, Pem};
use reqwest::{Certificate, ClientBuilder, Identity};
use webpki_root_certs::TLS_SERVER_ROOT_CERTS;

use crate::{Assignment, TlsPem};

const CA_FILE: &str = "CI_SERVER_TLS_CA_FILE";
const CERTIFICATE_FILE: &str = "CI_SERVER_TLS_CERT_FILE";
const KEY_FILE: &str = "CI_SERVER_TLS_KEY_FILE";

/// The roots that this machine trusts beyond the built-in ones.
static LOCAL_ROOTS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let roots = rustls_native_certs::load_native_certs().certs.into_iter();
    roots.filter(|root| !TLS_SERVER_ROOT_CERTS.contains(root)).map(|root| root.to_vec()).collect()
});

impl TlsPem {
    /// A client that trusts the system's roots, the built-in ones and `ca`, and shows the client certificate.
    pub fn http_client(&self) -> anyhow::Result<ClientBuilder> {
        let known = TLS_SERVER_ROOT_CERTS.iter().map(|root| &root[..]).chain(LOCAL_ROOTS.iter().map(Vec::as_slice));
        let mut roots: Vec<_> = known.filter_map(|root| Certificate::from_der(root).ok()).collect();
        if let Some(ca) = &self.ca {
            let own = Certificate::from_pem_bundle(ca.as_bytes()).context("tls-ca-file is not PEM")?;
            ensure!(!own.is_empty(), "tls-ca-file holds no PEM certificate");
            roots.extend(own);
        }
        let builder = reqwest::Client::builder().tls_certs_only(roots);
        let (Some(certificate), Some(key)) = (&self.certificate, &self.key) else { return Ok(builder) };
        let identity = Identity::from_pem(format!("{certificate}\n{}", key.expose()).as_bytes())
            .context("tls-cert-file and tls-key-file are not a PEM certificate and its key")?;
        Ok(builder.identity(identity))
    }
}

/// The roots that this machine trusts and a builder would not, as PEM.
pub fn local_roots() -> String {
    LOCAL_ROOTS.iter().map(|root| as_pem(root)).collect()
}

impl Assignment {
    /// The variables that name the files of [`Self::tls_files`].
    pub fn tls_file_names(&self) -> Vec<&'static str> {
        let secure = self.identity.gitlab_url.starts_with("https:") || self.tls.ca.is_some();
        let identity = self.tls.certificate.is_some() && self.tls.key.is_some();
        let files = [(CA_FILE, secure), (CERTIFICATE_FILE, identity), (KEY_FILE, identity)];
        files.into_iter().filter(|(_, exists)| *exists).map(|(name, _)| name).collect()
    }

    /// Name and content. The CA file is complete, since git uses it in place of the image's roots.
    pub fn tls_files(&self) -> Vec<(&'static str, String)> {
        let content = |name| match name {
            CA_FILE => {
                let built_in: String = TLS_SERVER_ROOT_CERTS.iter().map(|root| as_pem(root)).collect();
                self.builder_tls().ca.unwrap_or_default() + &built_in
            }
            CERTIFICATE_FILE => self.tls.certificate.clone().unwrap_or_default(),
            _ => self.tls.key.clone().unwrap_or_default().expose().into(),
        };
        self.tls_file_names().into_iter().map(|name| (name, content(name))).collect()
    }

    /// `tls` with the manager's own roots added.
    pub fn builder_tls(&self) -> TlsPem {
        let own = self.tls.ca.as_ref().map(|ca| format!("{}\n", ca.trim_end())).unwrap_or_default();
        TlsPem { ca: Some(own + &self.manager_roots).filter(|ca| !ca.is_empty()), ..self.tls.clone() }
    }
}

fn as_pem(der: &[u8]) -> String {
    pem::encode_config(&Pem::new("CERTIFICATE", der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}
