// The bearer token: asked for at a 401, and kept for this tab only.

const KEY = `crewrt-token:${location.pathname}`; // two apps may be mounted on one origin
const dialog = document.getElementById("sign-in");
const signOut = document.getElementById("sign-out");
let asking = null;

export const token = () => sessionStorage.getItem(KEY);

/** Resolves once there is another token to try. All refused requests wait on one dialog. */
export function replaceToken(refused) {
  if (!asking && token() === refused) asking = ask(refused);
  return asking;
}

function ask(refused) {
  const input = dialog.querySelector("input");
  sessionStorage.removeItem(KEY);
  dialog.querySelector(".problem").textContent = refused ? "The server did not accept that token." : "";
  dialog.showModal();
  return new Promise(resolve => {
    dialog.onsubmit = event => {
      event.preventDefault();
      sessionStorage.setItem(KEY, input.value.trim());
      input.value = "";
      signOut.hidden = false;
      asking = null;
      dialog.close();
      resolve();
    };
  });
}

dialog.onclose = () => asking && !dialog.open && dialog.showModal(); // nothing works behind it
signOut.hidden = !token();
signOut.onclick = () => {
  sessionStorage.removeItem(KEY);
  location.reload();
};
